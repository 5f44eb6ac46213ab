"""The server and the page of `label`, on loopback."""

import csv
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import vit_jax
from tests.app.conftest import Client
from tests.labelling.spreadsheet import Spreadsheet
from tests.support import MAIN, save, scene, write_colours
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
    expect(page.locator("h1")).to_have_text("Suggested: red", timeout=20_000)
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


@pytest.fixture
def page_of(start, tab):
    """Opens tabs on the view of all images, with the classes cat and dog."""

    def open_tabs(session, count=1):
        session.add_class("cat")
        session.add_class("dog")
        address = start(labelling_app(session, "labels.csv")).address
        pages = [tab(f"{address}/#kind=all") for _ in range(count)]
        return pages if count > 1 else pages[0]

    return open_tabs


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_caption(page, cell, text):
    from playwright.sync_api import expect

    expect(page.locator(f"#cell-{cell} div")).to_have_text(text, timeout=20_000)


@pytest.mark.slow
def test_a_tag_stays_after_a_double_click_and_a_second_tab(session, page_of):
    session.sheet.tags = True
    one, other = page_of(session, 2)
    one.click("#cell-0")
    one.dblclick("#classes >> text=cat", delay=150)
    expect_caption(one, 0, "cat")
    press(other, "1", "2")
    expect_caption(one, 0, "cat, dog")
    press(one, "Shift+Digit2")
    expect_caption(other, 0, "cat")
    assert Spreadsheet(session.sheet.file).rows[0]["tags"] == "cat"


@pytest.mark.slow
def test_accept_writes_no_class_but_the_one_that_is_shown(session, page_of):
    page = page_of(session)
    list(session.compute_features())
    session.label(range(5), "cat")
    session.label(range(40, 45), "dog")
    page.click("#suggestions >> text=dog")
    expect_caption(page, 0, "dog?")
    session.label(range(5), "dog")  # Another tab swaps the classes, and so the suggestions.
    session.label(range(40, 45), "cat")
    expect_caption(page, 0, "cat?")
    press(page, "Control+a", "Enter")
    page.wait_for_selector("text=no longer")
    assert not set(session.having(status="accepted")) & set(range(40, 60))


@pytest.mark.slow
@pytest.mark.parametrize("is_selected", [True, False], ids=["selected", "cursor"])
def test_a_key_first_shows_an_image_that_has_scrolled_out_of_sight(session, page_of, is_selected):
    page = page_of(session)
    if is_selected:
        page.click("#cell-0")
    page.evaluate("document.getElementById('grid').scrollTop = 1e6")
    press(page, "1")
    page.wait_for_selector("text=out of sight")
    press(page, "2")
    expect_caption(page, 0, "dog")
    assert (session.having("cat"), session.having("dog")) == ([], [0])


@pytest.mark.slow
def test_a_key_asks_before_it_labels_a_forgotten_part_of_the_selection(session, page_of):
    page = page_of(session)
    page.click("#cell-0")
    page.evaluate("document.getElementById('grid').scrollTop = 1e6")
    page.click("#cell-59")
    press(page, "1")
    page.wait_for_selector("text=1 of 2 had scrolled out of sight")
    assert session.having("cat") == []


@pytest.mark.slow
def test_the_key_after_an_undo_corrects_that_image_however_fast_it_comes(session, page_of):
    page = page_of(session)
    real = session.sheet.save
    session.sheet.save = lambda *given: (time.sleep(0.2), real(*given))
    press(page, "1", "1", "Control+z", "2", "1")
    expect_caption(page, 2, "cat")
    assert [label for label, _ in stored(session.sheet.file)[:4]] == ["cat", "dog", "cat", ""]


@pytest.mark.slow
def test_an_undo_returns_to_the_last_image_of_a_finished_batch(session, page_of):
    page = page_of(session)
    list(session.compute_features())
    batch = session.worth_labelling(24)
    press(page, "n")
    page.wait_for_selector("text=Worth labelling")
    page.wait_for_selector("#cell-0")
    press(page, *"1" * 24)
    page.wait_for_selector("text=24 of 60")
    press(page, "Control+z", "2")
    expect_caption(page, 0, "dog")
    assert session.having("dog") == batch[-1:]


@pytest.mark.slow
def test_a_view_that_is_opened_during_an_undo_stays_open(session, page_of):
    from playwright.sync_api import expect

    page = page_of(session)
    press(page, "1")
    expect_caption(page, 0, "cat")
    has_clicked, real = threading.Event(), session.sheet.save
    session.sheet.save = lambda *given: (has_clicked.wait(20), real(*given))
    press(page, "Control+z")
    page.click("[title='Show or rename: dog']")
    has_clicked.set()
    page.wait_for_selector("text=Undone")
    expect(page.locator("h1")).to_have_text("dog", timeout=20_000)


@pytest.mark.slow
def test_a_typo_in_the_file_shows_its_line_after_a_reload(session, page_of):
    page = page_of(session)
    spreadsheet = Spreadsheet(session.sheet.file)
    spreadsheet.edit("1.png", label="cat", label_status="labeled").save()
    page.reload()
    page.wait_for_selector("#problem >> text=line 3 has the label_status 'labeled'")
    page.wait_for_selector("body[data-ready]")
    press(page, "2")
    page.wait_for_selector("#notices >> text=Not saved. dog: 1")
    spreadsheet.edit("1.png", label_status="").save()
    expect_caption(page, 1, "cat")
    assert page.is_hidden("#problem")
    page.click("text=Undo the edit")
    page.wait_for_selector("#totals >> text=0 of 60")


@pytest.mark.slow
def test_a_missing_image_is_shown_and_can_be_removed(session, page_of):
    page = page_of(session)
    session.label([1], "cat")
    Path(session.paths[1]).unlink()
    page.click("#views >> text=Missing")
    expect_caption(page, 0, "cat")
    press(page, "x")
    expect_caption(page, 0, "removed")
    assert stored(session.sheet.file)[1] == ("cat", "removed")


@pytest.mark.slow
def test_an_image_that_was_just_renamed_is_shown(session, page_of):
    page = page_of(session)
    file = Path(session.paths[59])
    file.rename(file.with_name("renamed.png"))
    press(page, "End")
    page.wait_for_function("() => document.querySelector('#cell-59 img').naturalWidth")
    assert "renamed.png" in page.get_attribute("#cell-59", "title")


@pytest.mark.slow
def test_the_audit_asks_about_copies_and_says_what_it_did_not_check(start, trained, tab, tmp_path):
    save(scene(1), tmp_path / "images/cat/first.png")
    save(scene(1), tmp_path / "images/dog/copy.png")
    with vit_jax.Labelling(tmp_path / "images", tmp_path / "labels.csv", trained) as session:
        page = tab(start(labelling_app(session, "labels.csv")).address + "/#kind=audit")
        page.wait_for_selector("text=Which is right?", timeout=60_000)
        press(page, "y", "a")  # No answer is the default.
        page.wait_for_selector("text=The labels were not checked")
        assert "Nothing is left" not in page.inner_text("#finding")
        assert stored(session.sheet.file) == [("dog", "labelled"), ("dog", "removed")]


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
