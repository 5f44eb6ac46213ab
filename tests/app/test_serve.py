"""`serve`, on loopback."""

import http.client
import io
import json
import mimetypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.support import assert_close
from vit_jax.app import lanes, serve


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


@pytest.mark.parametrize("field", ["file", "image"])
def test_a_form_upload_gets_the_same_answer(client, files, field):
    body = files[0].read_bytes()
    answer = client.post("/predict", files={field: ("a.png", body)}, data={"note": "mine"})
    assert answer.json() == client.post("/predict", data=body).json()


@pytest.mark.parametrize(
    "options",
    [
        {"files": {"file": (None, "a.png")}},
        {"files": {"one": b"x", "other": b"x"}},
        {"data": b"cut", "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
    ],
    ids=["no file", "two files", "damaged"],
)
def test_a_form_without_one_file_is_refused(client, options):
    assert refusal(client, **options)[0] == 400


def test_a_form_past_the_limit_is_refused(client):
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    chunks = iter([start, *[bytes(2**20)] * 33])
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert refusal(client, data=chunks, headers=headers)[0] == 413


def encoded(side, form, **options):
    file = io.BytesIO()
    Image.new("L", (side, side)).save(file, form, **options)
    return file.getvalue()


def test_large_images_are_decoded_one_at_a_time_and_a_small_one_passes(client, model, files):
    def prepare(body):
        if body == large:
            decoding.append(body)
            gate.wait(30)
        return real(small)

    real = model.prepare
    small = files[0].read_bytes()
    large = encoded(4200, "PNG")
    gate = threading.Event()
    decoding = []
    count = lanes.MAX_LARGE_WAITING + 1
    with mock.patch.object(model, "prepare", prepare), ThreadPoolExecutor(count) as pool:
        jobs = [pool.submit(client.post, "/predict", data=large) for _ in range(count)]
        refused = next(as_completed(jobs)).result()
        passed = client.post("/predict", data=small)
        at_once = len(decoding)
        gate.set()
    assert (refused.status_code, passed.status_code, at_once) == (503, 200, 1)
    assert sum(job.result().ok for job in jobs) == lanes.MAX_LARGE_WAITING


@pytest.mark.parametrize(
    ("form", "options", "expected"),
    [
        ("PNG", {}, 3600),
        ("TIFF", {"compression": "tiff_deflate"}, 3600),
        ("JPEG", {"progressive": True}, 3600),
        ("JPEG", {}, 3600 // lanes.JPEG_SAVING),
    ],
)
def test_an_images_cost_is_read_from_its_header(form, options, expected):
    assert lanes.pixels_to_decode(encoded(60, form, **options), needs_all=False) == expected


def test_a_second_request_for_evidence_waits_for_its_turn(client, files):
    def ask(file):
        return client.post("/evidence?label=red", data=file.read_bytes()).status_code

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, files[:2])) == [200, 200]


def test_evidence_is_measured_no_further_once_its_client_has_gone(client, model, files):
    def outputs(pixels):
        calls.append(len(pixels))
        connection.close()
        time.sleep(0.2)
        return real(pixels)

    real = model.outputs
    calls = []
    connection = http.client.HTTPConnection(client.address.removeprefix("http://"))
    with mock.patch.object(model, "outputs", outputs):
        connection.request("POST", "/evidence?label=red", files[0].read_bytes())
        while not calls or client.get("/health").json()["waiting"]:
            time.sleep(0.01)
    assert len(calls) == 1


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
    start, model, files, monkeypatch
):
    def held(*arguments):
        gate.wait(30)
        return real(*arguments)

    real, gate, body = model.predict_prepared, threading.Event(), files[0].read_bytes()
    monkeypatch.setattr(serve, "MAX_WAITING", 3)
    client = start(serve.serving_app(model, "tiny"))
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


@pytest.mark.slow
def test_a_second_drop_replaces_the_first_files_name_answer_and_evidence(client, model, files, tab):
    def outputs(pixels):
        time.sleep(0.3)
        return real(pixels)

    real = model.outputs
    page = tab(client.address)
    with mock.patch.object(model, "outputs", outputs):
        page.set_input_files("#file", files[-1])
        page.wait_for_selector("text=Measuring which parts")
        drop = """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.from(bytes)], "second.png"));
            dispatchEvent(new DragEvent("drop", { dataTransfer }));
            return document.body.innerText;
        }"""
        at_once = page.evaluate(drop, list(files[0].read_bytes()))
        page.wait_for_selector("text=Orange speaks for blue")
    assert "second.png" in at_once
    assert files[-1].name not in at_once and "%" not in at_once
    assert page.input_value("#file") == ""


def test_scripts_keep_their_type_whatever_the_system_calls_them(start, model, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")  # As in many a Windows registry.
    assert mimetypes.guess_type("a.js")[0] == "text/plain"
    response = start(serve.serving_app(model, "tiny")).get("/static/serve.js")
    assert response.headers["content-type"].startswith("text/javascript")
