"""What each format stored, every release must open. Never write a released one's fixtures again."""

import json
import shutil

import numpy as np
import pytest

import vit_jax
from tests.fixtures import make
from tests.support import ROOT, assert_close, snapshot
from vit_jax import registry
from vit_jax.workdir.metadata import FORMAT_VERSION, Metadata, read_json, sealed
from vit_jax.workdir.runs import read_metrics

FIXTURES = ROOT / "tests" / "fixtures"
FORMATS = sorted(int(folder.name.removeprefix("format_")) for folder in FIXTURES.glob("format_*"))
QUICK = {(1, "table"), (2, "tags"), (2, "probe"), (3, "folder")}


def stored(number, name="expected.json"):
    folder = FIXTURES / f"format_{number}"
    return folder, json.loads((folder / name).read_text(encoding="utf-8"))


def has_its_task(number, name):
    """Whether the registry has a stored run's task. It is gone once its feature is deleted."""
    task = stored(number, f"{name}/metadata.json")[1]["task"]
    return task in registry.TASKS or ":" in task


@pytest.mark.parametrize(
    ("number", "name"), [*((n, "export") for n in FORMATS), (1, "workdir"), (2, "workdir")]
)
def test_an_image_model_predicts_as_it_did(number, name):
    folder, expected = stored(number)
    prediction = vit_jax.load(folder / name).predict(make.IMAGE)
    assert prediction.labels == expected["labels"]
    np.testing.assert_allclose(prediction.probabilities, expected["probabilities"], atol=1e-5)


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.slow
def test_a_workdir_on_the_digits_resumes_to_the_same_end(number, tmp_path):
    folder, expected = stored(number)
    workdir = shutil.copytree(folder / "workdir", tmp_path / "run")
    before = read_metrics(workdir)
    results = vit_jax.train(vit_jax.load_config("quickstart", expected["overrides"]), workdir)
    assert read_metrics(workdir)[: len(before)] == before
    assert results["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-3)


def test_a_kept_step_predicts_as_it_did():
    folder, expected = stored(3, "kept.json")
    prediction = vit_jax.load(folder / "kept" / "kept" / "2").predict(make.IMAGE)
    assert prediction.labels == expected["labels"]
    np.testing.assert_allclose(prediction.probabilities, expected["probabilities"], atol=1e-5)


def test_a_run_that_its_probe_won_opens_as_that_probe():
    workdir = FIXTURES / "format_4" / "probe_won"
    assert read_json(workdir / "results.json")["model"] == "first_probe"
    assert_close(vit_jax.load(workdir).weights, vit_jax.load(workdir / "first_probe").weights, 0)


def with_its_data(number, name, tmp_path):
    """Copies a stored run, and points it to its data, which was in a temporary folder."""
    folder = FIXTURES / f"format_{number}"
    make.write_data(tmp_path / "data")
    config, options = make.arguments(name, tmp_path / "data", folder)
    workdir = shutil.copytree(folder / name, tmp_path / "run")
    for file in [workdir / "metadata.json", *workdir.glob("first_probe/metadata.json")]:
        fields = read_json(file)
        fields["config"]["data.source"] = config.data.source
        file.write_text(json.dumps(sealed(fields)), encoding="utf-8")
    return workdir, config, options


@pytest.mark.parametrize(
    ("number", "name"),
    [run for run in ((1, "folder"), (2, "folder"), (2, "sentences")) if has_its_task(*run)],
)
def test_an_old_run_recovers_what_it_saw_and_keeps_that_when_its_data_goes(
    number, name, tmp_path, monkeypatch
):
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "cache"))
    workdir = with_its_data(number, name, tmp_path)[0]
    trained = int(Metadata.read(workdir).inputs["train data"].split()[0])
    assert len(vit_jax.load(workdir).seen.all) == trained
    shutil.rmtree(tmp_path / "data")
    assert len(vit_jax.load(workdir).seen.all) == trained


@pytest.mark.parametrize(("number", "name"), [(2, "tags"), (3, "folder")])
def test_an_old_run_recovers_its_sketches_and_subjects(number, name, tmp_path, monkeypatch):
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "cache"))
    body = vit_jax.load(with_its_data(number, name, tmp_path)[0]).seen.body
    assert body.sketches["hash"].tolist() == body.hashes.tolist() != []
    assert len(body.subjects) == (9 if name == "tags" else 0)


@pytest.mark.parametrize(
    ("number", "name"),
    [
        pytest.param(number, name, marks=[] if (number, name) in QUICK else pytest.mark.slow)
        for number in FORMATS
        for name in stored(number, "runs.json")[1]
        if has_its_task(number, name)
    ],
)
def test_a_run_keeps_its_held_out_examples_and_resumes(number, name, tmp_path, monkeypatch):
    expected = stored(number, "runs.json")[1][name]
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "cache"))
    workdir, config, options = with_its_data(number, name, tmp_path)

    before, lines = snapshot(workdir), read_metrics(workdir)
    scores = vit_jax.load(workdir, **options).evaluate()
    score, rounding = ("miou", 100) if name == "masks" else ("loss", 1)  # A pixel may tip over.
    assert scores[score] == pytest.approx(expected[f"stored_{score}"], rel=1e-4 * rounding)
    assert snapshot(workdir) == before

    results = vit_jax.train(config, workdir, **options)
    assert (results["step"], results["val_examples"]) == (
        expected["step"],
        expected["val_examples"],
    )
    assert read_metrics(workdir)[: len(lines)] == lines
    if (number, name) != (1, "matrix"):  # Its matrix goes on with Muon, where it had Adam.
        assert results[f"val_{score}"] == pytest.approx(
            expected[f"val_{score}"], rel=1e-3 * rounding
        )
    if name not in make.FINISHED:  # A finished run is left as it is.
        assert read_json(workdir / "metadata.json")["format_version"] == FORMAT_VERSION
        assert "rules" not in Metadata.read(workdir).config
        scores = vit_jax.load(workdir, **options).evaluate()
        assert scores[score] == pytest.approx(results[f"val_{score}"], rel=1e-4 * rounding)
