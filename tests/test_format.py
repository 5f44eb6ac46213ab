"""What format 1 stored, every release must open. Never write these fixtures again."""

import json
import shutil

import numpy as np
import pytest

import vit_jax
from tests.support import ROOT
from vit_jax.workdir.runs import read_metrics

STORED = ROOT / "tests" / "fixtures" / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))
PICTURE = np.uint8(np.arange(8 * 8 * 3).reshape(8, 8, 3))


@pytest.mark.parametrize("folder", ["workdir", "export"])
def test_an_image_model_predicts_as_it_did(folder):
    prediction = vit_jax.load(STORED / folder).predict(PICTURE)
    assert prediction.labels == EXPECTED["labels"]
    np.testing.assert_allclose(prediction.probabilities, EXPECTED["probabilities"], atol=1e-5)


def test_an_unfinished_workdir_resumes_to_the_same_end(tmp_path):
    workdir = shutil.copytree(STORED / "workdir", tmp_path / "run")
    before = read_metrics(workdir)
    results = vit_jax.train(vit_jax.load_config("quickstart", EXPECTED["overrides"]), workdir)
    assert read_metrics(workdir)[: len(before)] == before
    assert results["test_loss"] == pytest.approx(EXPECTED["test_loss"], rel=1e-3)


def test_a_translation_model_translates_as_it_did():
    model = vit_jax.load(STORED / "translation")
    assert model.translate("ein Hund", beam=1) == "a dog"
