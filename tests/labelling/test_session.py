"""Labelling from Python and by --next, and the file of labels as a SOURCE."""

import csv
import errno
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import vit_jax
from tests.support import COLOURS, save, scene, snapshot, splits_of, tiny_config, write_colours
from tests.transfer.test_transfer import config
from vit_jax.datasets.sources import open_source
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.messages import InputError, RunError
from vit_jax.training.build import prepare


@pytest.fixture(scope="module")
def model(trained):
    return vit_jax.load(trained)


@pytest.fixture
def session(model, tmp_path):
    """Thirty unlabelled images, of which 0 to 9 are blue, 10 to 19 green and the rest red."""
    folder = write_colours(tmp_path / "images", 10, seed=7)
    with vit_jax.Labelling(folder, tmp_path / "labels.csv", model, label_column="none") as opened:
        for name in COLOURS:
            opened.add_class(name)
        yield opened


def stored(session):
    with open(session.sheet.file, encoding="utf-8-sig") as file:
        return [tuple(row[1:3]) for row in csv.reader(file)][1:]


def labels_in(file, kind="required"):
    (found,) = open_source(str(file), labels=kind).values()
    return {Path(found.ids[row]).name: found.label(row) for row in range(len(found))}


def with_suggestions(session):
    list(session.compute_features())
    for n, name in enumerate(COLOURS):
        session.label(range(10 * n, 10 * n + 5), name)
    for name in COLOURS:
        session.accept(session.suggested(name)[:4], name)
    return session.sheet.file


def test_every_action_is_in_the_file_and_can_be_undone(session, tmp_path):
    images, states, tickets = snapshot(tmp_path / "images"), [stored(session)], []
    for action in (
        lambda: session.label([0, 1], "blue"),
        lambda: session.mark([1, 2], "none"),
        lambda: session.accept([0, 3], "red"),
        lambda: session.rename_class("blue", "=1+1"),
        lambda: session.rename_class("red", "green"),
    ):
        tickets.append(action())
        states.append(stored(session))
    expected = [("'=1+1", "labelled"), ("", "none"), ("", "none"), ("green", "accepted"), ("", "")]
    assert states.pop()[:5] == expected
    assert labels_in(session.sheet.file) == {"0.png": "=1+1", "3.png": "green"}
    for ticket in reversed(tickets):
        session.undo(ticket)
        assert stored(session) == states.pop()
    assert session.sheet.classes == list(COLOURS)
    assert snapshot(tmp_path / "images") == images


def test_an_undo_keeps_a_later_change(session):
    first = session.label([0, 1], "blue")
    session.label([1], "red")
    session.undo(first)
    assert stored(session)[:2] == [("", ""), ("red", "labelled")]


def test_a_second_session_cannot_open_the_same_file(session, model, tmp_path):
    with pytest.raises(InputError, match="Another label command has"):
        vit_jax.Labelling(tmp_path / "images", session.sheet.file, model)


def test_a_spreadsheets_edits_survive_an_action_and_a_restart(session, model, tmp_path):
    session.label([1], "red")
    file = session.sheet.file  # As a spreadsheet saves it, with a typed label and a new column.
    text = (
        file.read_text()
        .replace("audited", "audited,note")
        .replace("2.png,,,", "2.png,teal,,,hm", 1)
    )
    file.write_text(text.replace(",", ";"), "utf-8-sig", newline="\r\n")
    session.label([3], "blue")
    assert "2.png,teal,labelled,,hm" in file.read_text()
    session.close()
    (tmp_path / "images/blue/1.png").unlink()
    save(scene(0), tmp_path / "images/new.png")
    with vit_jax.Labelling(tmp_path / "images", file, model, label_column="none") as again:
        assert again.summary()["classes"] == [["blue", 1], ["green", 0], ["red", 1], ["teal", 1]]
        assert len(stored(again)) == 31


def test_a_full_disk_refuses_the_action_and_keeps_the_rest(session):
    session.label([0], "blue")
    before, full = stored(session), OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch("os.fsync", side_effect=[None, full, None]),
        pytest.raises(RunError, match="full"),
    ):
        session.label([0, 1], "red")
    assert stored(session) == before and session.having("red") == []
    session.label([1], "red")
    assert stored(session)[:2] == [("blue", "labelled"), ("red", "labelled")]


@pytest.mark.parametrize("name", ["", "Blue", "a;b", "N/A", "x" * 101])
def test_a_name_that_training_would_refuse_is_refused_at_once(session, name):
    with pytest.raises(InputError):
        session.add_class(name)


def test_odd_names_come_back(model, tmp_path):
    names = ["=cmd.png", ' a, "b".png', "é;-x.png", "<b>.png"]
    for name in [*names, "line\nbreak.png"]:
        save(scene(0), tmp_path / name)
    with vit_jax.Labelling(tmp_path, tmp_path / "a.csv", model, tags=True) as session:
        for tag in ("golden retriever", "+x"):
            session.add_class(tag)
            session.label(range(4), tag)
        session.unlabel([session.paths.index(str(tmp_path / names[0]))], "+x")
        session.mark([session.paths.index(str(tmp_path / names[1]))], "none")
    tags = ["golden retriever", "", "+x;golden retriever", "+x;golden retriever"]
    assert labels_in(tmp_path / "a.csv", "tags") == dict(zip(names, tags, strict=True))


def test_a_users_table_is_never_written(model, tmp_path):
    save(scene(0), tmp_path / "<b>.png")
    (theirs := tmp_path / "b.csv").write_text("path,label\n<b>.png,cat\n")
    with pytest.raises(InputError, match="will not be overwritten"):
        vit_jax.Labelling(theirs, theirs, model)
    assert theirs.read_text() == "path,label\n<b>.png,cat\n"


def test_next_takes_a_table_with_blanks_and_gives_the_pages_choice(cli, trained, model, tmp_path):
    files = sorted(write_colours(tmp_path, 10, seed=7).rglob("*.png"))
    lines = [f"{x},{x.parent.name if x.stem in '01' else ''}\n" for x in files]
    (table := tmp_path / "pool.csv").write_text("path,label\n" + "".join(lines))
    files[5].write_text("damaged")
    status, out, err = cli("label", table, "--next=4", "--json", f"--model={trained}")
    found = list(map(json.loads, out.splitlines()))
    assert (status, len(found), "5.png: not an image" in err) == (0, 4, True)
    assert all(Path(x["path"]).stem not in "01" for x in found)
    assert all(x["suggestion"] == Path(x["path"]).parent.name for x in found)
    assert found == vit_jax.Labelling(table, model=model).next(4)
    assert len(open_source(str(table))["all"]) == 6


def test_suggestions_are_never_scored_nor_trained_on_beside_a_held_out_label(session, model):
    file = with_suggestions(session)
    own = {session.paths[n] for n in session.having(status="labelled")}
    assert all(Path(session.paths[n]).parent.name == x for x in COLOURS for n in session.having(x))
    keys = {"data.group": "none"}
    held_out = splits_of(tiny_config(file, keys))
    assert {*held_out["train"].ids, *held_out["val"].ids} == own
    folds = splits_of(tiny_config(file, keys), cross_validation=True)
    assert (len(folds["train"]), set(folds["val"].ids)) == (27, own)
    assert len(splits_of(tiny_config(file, keys | {"data.hold_out": False}))["train"]) == 27
    assert model.evaluate(file)["examples"] == 15


def test_a_probe_computes_no_feature_that_labelling_has(session, trained):
    file = with_suggestions(session)
    with mock.patch.object(ImageRunner, "run", side_effect=AssertionError):
        run = prepare(config("linear_probe", file, trained, {"data.group": "none"}))
        assert len(run.probe.train_outputs) == 27


@pytest.mark.slow
def test_a_probes_score_owes_nothing_to_accepted_suggestions(session, trained, tmp_path):
    def probe(name):
        keys = {"data.group": "none", "data.source": shutil.copy(file, tmp_path / f"{name}.csv")}
        results = vit_jax.train(config("linear_probe", file, trained, keys), tmp_path / name)
        return results, vit_jax.load(tmp_path / name)

    file = with_suggestions(session)
    (results, right) = probe("right")
    file.write_text(file.read_text().replace("blue,accepted,,blue", "red,accepted,,red"))
    other, wrong = probe("wrong")
    assert (results["val_examples"], results["folds"]) == (15, 5)
    assert other["val_loss"] == results["val_loss"] == pytest.approx(right.evaluate()["loss"])
    assert not np.allclose(right.weights["params/head/kernel"], wrong.weights["params/head/kernel"])


def test_the_audits_findings_are_settled_once(model, tmp_path):
    folder = write_colours(tmp_path / "images", 10, seed=7)
    (folder / "red/0.png").rename(folder / "blue/stray.png")
    save(scene(1), folder / "green/a.png")
    save(scene(1, 32), folder / "green/b.png")

    def opened():
        session = vit_jax.Labelling(folder, tmp_path / "labels.csv", model, group="none")
        session.audit()
        return session

    with opened() as session:
        for x in session.findings():
            if x in session.findings():
                session.settle(x["id"], x["kind"], x["path"].endswith(("stray.png", "b.png")))
    found = labels_in(tmp_path / "labels.csv")
    assert (found["stray.png"], "a.png" in found, "b.png" in found) == ("red", True, False)
    with opened() as session:
        assert not [x for x in session.findings() if x["path"].endswith(("stray.png", "b.png"))]


def test_subjects_stay_together_under_a_new_name(model, tmp_path):
    for number in range(48):
        save(scene(number), tmp_path / f"images/{'ab'[number // 24]}/p{number // 2}/{number}.png")
    with vit_jax.Labelling(tmp_path / "images", tmp_path / "a.csv", model) as session:
        session.rename_class("a", "c")
    train = splits_of(tiny_config(tmp_path / "a.csv"), cross_validation=True)["train"]
    assert len(set(train.columns["group"])) == 24


def test_tags_are_read_as_in_training(model, colours, tmp_path):
    rows = zip(sorted(colours.rglob("*.png")), ["cat|dog", "cat", ""], strict=False)
    (tmp_path / "b.csv").write_text("path,tags\n" + "".join(f"{p},{x}\n" for p, x in rows))
    vit_jax.Labelling(tmp_path / "b.csv", tmp_path / "c.csv", model).close()
    assert labels_in(tmp_path / "c.csv", "tags") == labels_in(tmp_path / "b.csv", "tags")


def test_the_head_learns_from_no_held_out_label(session):
    list(session.compute_features())
    session.label([0], "blue")
    session.label([29], "red")
    assert session.summary()["suggestions"]
    header, *lines = session.sheet.file.read_text().splitlines()
    marked = [f"{line},{n == 29}" for n, line in enumerate(lines)]
    session.sheet.file.write_text("\n".join([f"{header},is_valid", *marked]))
    assert not session.summary()["suggestions"]


@pytest.fixture
def audited(model, tmp_path):
    """A session whose audit has found a red image among the blue ones."""
    folder = write_colours(tmp_path / "images", 10, seed=7)
    (folder / "red/0.png").rename(folder / "blue/stray.png")
    with vit_jax.Labelling(folder, tmp_path / "labels.csv", model, group="none") as session:
        session.audit()
        yield session


def doubts(session):
    return [(x["label"], x["suggestion"]) for x in session.findings() if x["kind"] == "label"]


def test_findings_follow_renamed_classes(audited):
    audited.rename_class("blue", "navy")
    ticket = audited.rename_class("red", "ruby")
    assert doubts(audited) == [("navy", "ruby")]
    audited.undo(ticket)
    assert doubts(audited) == [("navy", "red")]
    audited.settle(audited.findings()[0]["id"], "label", True)
    assert labels_in(audited.sheet.file)["stray.png"] == "red"


def test_a_finding_is_not_settled_with_a_label_that_the_user_never_saw(audited):
    with pytest.raises(InputError, match="no longer about 'green'"):
        audited.settle(audited.findings()[0]["id"], "label", True, "green")


def test_the_summary_says_what_the_audit_did_not_check(session):
    session.audit()
    session.label([0], "blue")
    summary = session.summary()
    assert summary["not_checked"] == {"label": "the images have no labels"}
    assert summary["labels_since_audit"] == 1


def test_copies_whose_labels_cannot_be_judged_are_asked_about(model, tmp_path):
    save(scene(1), tmp_path / "images/cat/first.png")
    save(scene(1), tmp_path / "images/dog/copy.png")
    with vit_jax.Labelling(tmp_path / "images", tmp_path / "labels.csv", model) as session:
        session.audit()
        (finding,) = session.findings()
        with pytest.raises(InputError, match="which label is right"):
            session.settle(finding["id"], "duplicate", True)
        session.settle(finding["id"], "duplicate", True, label="dog")
    assert labels_in(tmp_path / "labels.csv") == {"first.png": "dog"}
