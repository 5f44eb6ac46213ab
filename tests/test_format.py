"""What each format stored, every release must open. Never write a released one's fixtures again."""

import json
import shutil

import numpy as np
import pytest

import vit_jax
from tests.support import ROOT
from vit_jax.workdir.metadata import FORMAT_VERSION, Metadata
from vit_jax.workdir.runs import read_metrics

FIXTURES = ROOT / "tests" / "fixtures"
PICTURE = np.uint8(np.arange(8 * 8 * 3).reshape(8, 8, 3))
each_format = pytest.mark.parametrize("number", range(1, FORMAT_VERSION + 1))


def stored(number):
    folder = FIXTURES / f"format_{number}"
    return folder, json.loads((folder / "expected.json").read_text(encoding="utf-8"))


@each_format
@pytest.mark.parametrize("name", ["workdir", "export"])
def test_an_image_model_predicts_as_it_did(number, name):
    folder, expected = stored(number)
    prediction = vit_jax.load(folder / name).predict(PICTURE)
    assert prediction.labels == expected["labels"]
    np.testing.assert_allclose(prediction.probabilities, expected["probabilities"], atol=1e-5)


@each_format
def test_an_unfinished_workdir_resumes_to_the_same_end(number, tmp_path):
    folder, expected = stored(number)
    workdir = shutil.copytree(folder / "workdir", tmp_path / "run")
    before = read_metrics(workdir)
    results = vit_jax.train(vit_jax.load_config("quickstart", expected["overrides"]), workdir)
    assert read_metrics(workdir)[: len(before)] == before
    assert results["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-3)
    assert Metadata.read(workdir).config["rules"] == number


def test_a_translation_model_translates_as_it_did():
    model = vit_jax.load(FIXTURES / "format_1" / "translation")
    assert model.translate("ein Hund", beam=1) == "a dog"
