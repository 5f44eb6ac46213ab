"""The server and the page of `label`, on loopback."""

import csv
import signal
import subprocess
import time

import pytest

import vit_jax
from tests.app.conftest import Client
from tests.support import MAIN, write_colours
from vit_jax.app.label import labelling_app

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def session(trained, tmp_path):
    folder = write_colours(tmp_path / "images", 20, seed=7)
    (folder / "blue/0.png").rename(folder / f"blue/0{HOSTILE}.png")
    with vit_jax.Labelling(folder, tmp_path / "labels.csv", trained, label_column="none") as opened:
        yield opened


def stored(file):
    with open(file, encoding="utf-8") as text:
        return [(row["label"], row["label_status"]) for row in csv.DictReader(text)]


def test_only_its_own_page_gets_in_and_only_to_the_sources_images(start, session):
    session.compute_features = list
    client = start(labelling_app(session, "labels.csv"))
    known = client.get("/api/state").json()["start"]
    assert client.get(f"/image/{known}/59").headers["Content-Type"] == "image/jpeg"
    for path in ("60", "-1", "..%2F..%2Flabels.csv", "../../static/../label.py"):
        assert client.get(f"/image/{known}/{path}").status_code in (400, 404, 422)

    def add(**headers):
        action = {"do": "add_class", "name": "a"}
        return client.post("/api/do", json=action, headers={"X-Start": known} | headers).status_code

    port = client.address.rpartition(":")[2]
    for headers in (
        {"Host": f"rebound.example:{port}"},
        {"Host": f"rebound.example:{port}", "Origin": f"http://rebound.example:{port}"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert add(**headers) == client.get(f"/image/{known}/0", headers=headers).status_code == 403
    assert (add(**{"X-Start": "before"}), session.sheet.classes) == (409, [])
    assert (add(Origin=client.address), session.sheet.classes) == (200, ["a"])


@pytest.mark.slow
def test_a_user_labels_by_mouse_and_keys_accepts_and_undoes(start, session, tab):
    from playwright.sync_api import expect

    address, file = start(labelling_app(session, "labels.csv")).address, session.sheet.file
    page, other = tab(address), tab(address)
    page.bring_to_front()
    page.click("text=All images")
    page.click("#cell-0")
    page.click("#cell-2", modifiers=["Shift"])
    page.fill("#name", HOSTILE)
    page.keyboard.press("Enter")
    expect(page.locator("#cell-2 div")).to_have_text(HOSTILE)
    assert stored(file)[:4] == [(HOSTILE, "labelled")] * 3 + [("", "")]
    assert HOSTILE in page.get_attribute("#cell-0", "title")

    page.fill("#name", "red")
    page.keyboard.press("Enter")
    expect(page.locator("#classes .entry")).to_have_count(2)
    for key in ("Escape", "End", "Shift+ArrowLeft", "Shift+ArrowLeft", "2", "ArrowLeft", "0"):
        page.keyboard.press(key)
    expect(page.locator("#cell-56 div")).to_have_text("none of these")
    page.keyboard.press("Control+z")
    expect(page.locator("#status")).to_contain_text("Undone")
    assert stored(file)[56:] == [("", "")] + [("red", "labelled")] * 3

    expect(page.locator("#working")).to_be_hidden(timeout=60_000)
    page.click("#suggestions >> text=red")
    expect(page.locator("h1")).to_have_text("Suggested: red")
    page.click("#cell-0")
    page.click("#cell-9", modifiers=["Shift"])
    page.keyboard.press("Enter")
    expect(page.locator("#totals")).to_contain_text("10 accepted")
    assert stored(file)[40:].count(("red", "accepted")) == 10
    expect(other.locator("#totals")).to_contain_text("10 accepted")
    page.reload()
    expect(page.locator("h1")).to_have_text("Suggested: red")
    page.click("#undo")
    expect(page.locator("#totals")).to_contain_text(" 0 accepted")

    page.keyboard.press("n")
    expect(page.locator(".cell")).to_have_count(24)
    first, real = session.worth_labelling(24), session.sheet.save
    session.sheet.save = lambda *given: (time.sleep(0.3), real(*given))  # The user is far ahead.
    for cell, key in ((5, "1"), (9, "2")):
        page.click(f"#cell-{cell}")
        page.keyboard.press(key)
    page.keyboard.press("0")
    expect(page.locator("#cell-10 div")).to_have_text("none of these")
    assert [stored(file)[first[n]][0] for n in (5, 9)] == [HOSTILE, "red"]
    for key in ("Control+a", "2"):
        page.keyboard.press(key)
    expect(page.locator("#totals")).to_contain_text("30 of 60")
    expect(page.locator(".cell .labelled")).to_have_count(0)
    page.set_viewport_size({"width": 390, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_the_audits_queue_takes_one_key_for_each(start, trained, tab, tmp_path):
    folder = write_colours(tmp_path / "images", 10, seed=7)
    (folder / "red/0.png").rename(folder / "blue/stray.png")
    with vit_jax.Labelling(folder, tmp_path / "labels.csv", trained, group="none") as session:
        page = tab(start(labelling_app(session, "labels.csv")).address)
        page.click("#views >> text=Audit")
        page.wait_for_selector("text=This is labelled blue", timeout=60_000)
        page.keyboard.press("y")
        page.wait_for_selector("text=Saved")
        assert "stray.png,red,labelled,label" in session.sheet.file.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "in_background"),
    [(signal.SIGKILL, False), (signal.SIGINT, False), (signal.SIGINT, True)],
)
def test_the_command_prints_its_address_and_a_stop_loses_nothing(
    trained, colours, tmp_path, stop, in_background
):
    command = [*MAIN, "label", colours, f"--out={tmp_path}/a.csv", f"--model={trained}", "--port=0"]
    if in_background:  # A script's `&` starts a program with SIGINT ignored.
        command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = Client(server.stdout.readline().strip("/\n"))
            assert client.address.startswith("http://127.0.0.1:")
            headers = {"X-Start": client.get("/api/state").json()["start"]}
            client.post("/api/do", json={"do": "mark", "ids": [0], "name": "none"}, headers=headers)
        finally:
            server.send_signal(stop)
    assert server.returncode in (130, -signal.SIGKILL)
    assert stored(tmp_path / "a.csv")[0] == ("", "none")
    assert "split" in (tmp_path / "a.csv").read_text().partition("\n")[0]
