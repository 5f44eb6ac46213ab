"""`serve`, on loopback."""

import http.client
import json
import mimetypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import vit_jax
from tests.support import assert_close
from vit_jax.app import serve


@pytest.fixture(scope="module")
def model(trained):
    return vit_jax.load(trained, batch_size=4)


@pytest.fixture(scope="module")
def client(start, model):
    return start(serve.serving_app(model, "<b>tiny"))


@pytest.fixture(scope="module")
def files(colours):
    return sorted((colours / "test").rglob("*.png"))


def test_concurrent_requests_are_batched_and_answered_as_predict_does(
    cli, client, model, trained, files
):
    def slowly(images, top_k):
        sizes.append(len(images))
        time.sleep(0.05)
        return real(images, top_k)

    real, sizes, bodies = model.predict_prepared, [], [x.read_bytes() for x in files]
    bodies.insert(5, bodies[0][:60])
    with mock.patch.object(model, "predict_prepared", slowly), ThreadPoolExecutor(13) as pool:
        answers = list(pool.map(lambda x: client.post("/predict?top_k=2", data=x), bodies))
    damaged = answers.pop(5)
    assert (damaged.status_code, "damaged" in damaged.json()["error"]) == (400, True)
    assert sum(sizes) == 12 and max(sizes) > 1
    lines = cli("predict", trained, *files, "--json", "--top-k=2")[1].splitlines()
    for answer, line in zip(answers, map(json.loads, lines), strict=True):
        assert answer.json()["labels"] == line["labels"]
        assert_close(answer.json()["probabilities"], line["probabilities"])


def refusal(client, path="/predict", **options):
    """Returns the status and the cause of a refused request, which must leave the queue empty."""
    answer = client.post(path, **options)
    assert client.get("/health").json()["waiting"] == 0
    return answer.status_code, answer.json()["error"]


def test_an_empty_body_is_refused(client):
    assert refusal(client, data=b"")[0] == 400


def test_a_top_k_of_zero_is_refused(client, files):
    assert refusal(client, "/predict?top_k=0", data=files[0].read_bytes())[0] == 422


def test_a_form_upload_is_told_to_send_the_file_itself(client):
    assert "--data-binary" in refusal(client, files={"file": b"x"})[1]


def test_a_streamed_body_past_the_limit_is_refused(client):
    assert refusal(client, data=(bytes(2**20) for _ in range(33)))[0] == 413


def test_an_announced_body_past_the_limit_is_refused_unread(client):
    announced = http.client.HTTPConnection(client.address.removeprefix("http://"), timeout=5)
    announced.request("POST", "/predict", headers={"Content-Length": 2**40})
    assert "32 MiB" in json.load(announced.getresponse())["error"]
    announced.close()
    assert client.get("/health").json()["waiting"] == 0


def test_the_openapi_schema_names_the_bodys_type(client):
    assert "application/octet-stream" in client.get("/openapi.json").text


def test_a_full_queue_is_refused_at_once_and_the_others_are_answered(
    client, model, files, monkeypatch
):
    def held(*arguments):
        gate.wait(30)
        return real(*arguments)

    real, gate, body = model.predict_prepared, threading.Event(), files[0].read_bytes()
    monkeypatch.setattr(serve, "MAX_WAITING", 3)
    with mock.patch.object(model, "predict_prepared", held), ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(client.post, "/predict", data=body) for _ in range(3)]
        while client.get("/health").json()["waiting"] < 3:
            time.sleep(0.01)
        refused = client.post("/predict", data=body)
        gate.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert [x.result().status_code for x in waiting] == [200] * 3


def test_a_taken_port_is_refused_before_the_model_loads(cli, client):
    status, _, err = cli("serve", "no-such-model", f"--port={client.address.rpartition(':')[2]}")
    assert (status, "Choose another --port" in err) == (2, True)


@pytest.mark.slow
def test_the_page_shows_the_answer_and_its_evidence(client, model, files, tab):
    found = client.post("/evidence?label=red", data=files[-1].read_bytes()).json()["evidence"]
    assert_close(np.array(found[0]), model.evidence(model.prepare(files[-1]))[2], 1e-3)
    page = tab(client.address)
    assert page.inner_text("h1") == "<b>tiny"
    page.set_input_files("#file", files[-1])
    page.wait_for_selector("text=Orange speaks for red")
    assert f"{model.predict(files[-1]).probabilities[0]:.1%}" in page.inner_text("tr")
    page.set_input_files("#file", __file__)
    page.wait_for_selector("text=not an image in a known format")


def test_scripts_keep_their_type_whatever_the_system_calls_them(start, model, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")  # As in many a Windows registry.
    assert mimetypes.guess_type("a.js")[0] == "text/plain"
    response = start(serve.serving_app(model, "tiny")).get("/static/serve.js")
    assert response.headers["content-type"].startswith("text/javascript")
