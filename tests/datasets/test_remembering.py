"""A model remembers its subjects and its images, and is scored on neither, nor on their copies."""

import json
import shutil

import numpy as np
import pytest

import vit_jax
from tests.support import ROOT, ctrl_c_at, save, scene, tiny_config
from vit_jax.messages import InputError
from vit_jax.training.build import prepare
from vit_jax.workdir.metadata import read_arrays

pytestmark = pytest.mark.slow  # Nearly all of these need a run that was trained on subjects.
FIXTURES = ROOT / "tests" / "fixtures"


def write_table(folder, ids, first_scene, header="patient_id"):
    """Writes two new images of each subject, and returns their table."""
    rows = [f"path,label,{header}"]
    for number in range(2 * len(ids)):
        save(scene(first_scene + number, 48), folder / f"{number}.png")
        rows.append(f"{number}.png,{'ab'[number // 2 % 2]},{ids[number // 2]}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def config_of(table, **more):
    return tiny_config(table, {"data.hold_out": False, "train.epochs": 1} | more)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """A run on the patients 1 to 6 and P1 to P6, whose data has since been moved."""
    root = tmp_path_factory.mktemp("clinic")
    ids = [f"{prefix}{number}" for prefix in ("", "P") for number in range(1, 7)]
    vit_jax.train(config_of(write_table(root / "first", ids, 0)), root / "run")
    (root / "first").rename(root / "moved")
    return root / "run"


def building_on(model, source, key="init_from", **more):
    random_start = {"init.attention": "random", "init.positions": "random"}
    return tiny_config(
        source, {key: model, "transfer.from_probe": key != "init_from"} | random_start | more
    )


def counts(scores):
    return scores["examples"], scores["seen_examples"]


def test_evaluate_leaves_out_other_images_of_the_training_subjects(clinic, tmp_path):
    table = write_table(tmp_path, ["p1", "P2", "P3", "P7"], 100, header="Patient")
    assert counts(vit_jax.load(clinic).evaluate(table)) == (2, 6)


def test_a_folder_names_the_same_subject_as_a_table(clinic, tmp_path):
    save(scene(100), tmp_path / "a/P1/0.png")
    save(scene(101), tmp_path / "b/P7/0.png")
    assert counts(vit_jax.load(clinic).evaluate(tmp_path)) == (1, 1)


def test_a_lesion_is_not_the_patient_with_its_number(clinic, tmp_path):
    table = write_table(tmp_path, [1, 2], 100, header="lesion_id")
    assert counts(vit_jax.load(clinic).evaluate(table)) == (4, 0)


@pytest.mark.parametrize(("answer", "expected"), [("yes", (2, 4)), ("no", (6, 0))])
def test_plain_ids_are_refused_until_the_user_says_whose_they_are(
    clinic, tmp_path, cli, answer, expected
):
    table = write_table(tmp_path, ["5.0", "006", "7"], 100)
    status, _, err = cli("evaluate", clinic, f"--data={table}")
    assert (status, "--same-subjects=yes" in err) == (2, True)
    out = cli("evaluate", clinic, f"--data={table}", f"--same-subjects={answer}", "--json")[1]
    assert counts(json.loads(out)) == expected


def test_a_training_image_shows_that_plain_ids_are_the_same(clinic, tmp_path):
    table = write_table(tmp_path, [1, 2, 7], 100)
    shutil.copy(clinic.parent / "moved/0.png", tmp_path / "0.png")
    assert counts(vit_jax.load(clinic).evaluate(table)) == (2, 4)


def test_evaluate_leaves_out_resized_and_resaved_copies(clinic, tmp_path):
    for number, side in enumerate((32, 48, 96)):
        save(scene(number, 48).resize((side, side)), tmp_path / f"a/{number}.jpg", quality=85)
        save(scene(100 + number, side), tmp_path / f"b/{number}.jpg", quality=85)
    assert counts(vit_jax.load(clinic).evaluate(tmp_path)) == (3, 3)


@pytest.mark.parametrize("key", ["init_from", "teacher"])
def test_val_is_held_out_of_subjects_that_an_earlier_model_has_not_seen(key, clinic, tmp_path):
    ids = [f"P{number}" for number in range(1, 7)] + [f"Q{number}" for number in range(6)]
    config = building_on(clinic, write_table(tmp_path, ids, 100), key, **{"data.val_fraction": 0.5})
    val = prepare(config).data.splits["val"].examples
    assert set(val.columns["subject:patient_id"]) == set(ids[6:])


def test_a_copy_of_what_the_start_was_trained_on_leaves_a_given_test_split(clinic, tmp_path):
    for number in range(8):
        split = "train" if number < 4 else "test"
        save(scene(100 + number), tmp_path / split / "ab"[number % 2] / f"{number}.png")
    save(scene(0, 48).resize((40, 40)), tmp_path / "test/a/copy.jpg", quality=90)
    data = prepare(building_on(clinic, tmp_path)).data
    assert (len(data.splits["test"]), data.left_out) == (4, {"seen_left_out": 1})


def test_an_export_holds_no_subjects_and_elsewhere_says_so(clinic, tmp_path, cli, monkeypatch):
    export = tmp_path / "export"
    assert cli("export", clinic, "--format=safetensors", f"--out={export}")[0] == 0
    stored = read_arrays(export / "seen.safetensors")
    assert stored.keys() == {"body", "head", "body_lacks", "head_lacks"}
    assert not np.isin(vit_jax.load(clinic).seen.body.subjects, stored["body"]).any()

    table = write_table(tmp_path / "second", ["P1", "P7"], 100)
    assert counts(vit_jax.load(export).evaluate(table)) == (2, 2)
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match=r"export does not say.*--same-subjects=no"):
        vit_jax.load(export).evaluate(table)
    assert counts(vit_jax.load(export).evaluate(table, same_subjects="no")) == (4, 0)


def test_a_resumed_run_still_knows_its_subjects(tmp_path):
    config = config_of(write_table(tmp_path / "data", [f"P{n}" for n in range(12)], 0))
    with ctrl_c_at(1):
        vit_jax.train(config, tmp_path / "run")
    vit_jax.train(config, tmp_path / "run")
    assert len(vit_jax.load(tmp_path / "run").seen.body.subjects) == 12


def test_an_old_run_whose_data_is_gone_asks_before_it_scores(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "cache"))
    old = FIXTURES / "format_2" / "folder"
    table = write_table(tmp_path, ["P1", "P2"], 100)
    status, _, err = cli("evaluate", old, f"--data={table}")
    assert (status, "--same-subjects=no" in err) == (2, True)
    assert cli("evaluate", old, f"--data={table}", "--same-subjects=no")[0] == 0


def test_a_run_from_an_old_run_whose_data_is_gone_asks_once(colours, tmp_path, monkeypatch):
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "cache"))
    keys = {"init_from": FIXTURES / "format_2" / "folder", "data.image_size": ""}
    keys |= {"data.source": colours, "runtime.devices": 1}
    with pytest.raises(InputError, match=r"no record.*data\.same_subjects=no"):
        prepare(vit_jax.load_config("linear_probe", keys))
    experiment = prepare(vit_jax.load_config("linear_probe", keys | {"data.same_subjects": "no"}))
    assert not experiment.data.seen().whole.has_gaps


def test_table_flags_without_data_are_refused(clinic, tmp_path, cli):
    status, _, err = cli("evaluate", clinic, "--label-column=later")
    assert (status, "--data=SOURCE" in err) == (2, True)
    table = write_table(tmp_path, ["a", "a"], 100, header="later")
    out = cli("evaluate", clinic, "--label-column=later", f"--data={table}", "--json")[1]
    assert json.loads(out)["per_class"]["a"]["examples"] == 4
