"""Intervals, calibration, and whether an image is familiar."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve

import vit_jax
from tests.support import assert_close
from vit_jax.inference.familiarity import Familiarity
from vit_jax.tasks.mistakes import accuracy_interval, calibration


def test_the_interval_is_wilsons():
    expected = binomtest(81, 263).proportion_ci(method="wilson")
    assert_close(accuracy_interval(81 / 263, 263), list(expected))


def test_the_reliability_curve_is_scikit_learns():
    random = np.random.default_rng(0)
    confidence = random.uniform(0.3, 1, 20_000)
    right = random.random(20_000) < confidence - 0.2
    found = calibration(confidence, right)
    curve = [[row[key] for row in found["reliability"]] for key in ("accuracy", "confidence")]
    assert_close(np.array(curve), np.array(calibration_curve(right, confidence, n_bins=15)))
    assert found["calibration_error"] == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("held_out", [0, 20, 2000])
def test_the_threshold_accepts_95_in_100_of_new_images(held_out):
    features = np.random.default_rng(0).normal(size=(8000, 16)) + 5 * np.eye(16)[0]
    fitted = Familiarity.fit(features[:1000], features[1000 : 1000 + held_out], np.arange(1000))
    accepted = [each["familiar"] for each in fitted.of(features[3000:])]
    assert np.mean(accepted) == pytest.approx(0.95, abs=0.015)
    assert not any(each["familiar"] for each in fitted.of(-features[:100]))


def test_several_shots_of_each_subject_do_not_make_new_subjects_unfamiliar():
    random = np.random.default_rng(0)
    subjects = random.normal(size=(1000, 16)) + 5 * np.eye(16)[0]
    shots = subjects[:100].repeat(8, axis=0) + 0.05 * random.normal(size=(800, 16))
    fitted = Familiarity.fit(shots, shots[:0], np.arange(800) // 8)
    assert np.mean([each["familiar"] for each in fitted.of(subjects[100:])]) > 0.9


@pytest.mark.slow
def test_a_probe_and_its_export_know_a_stranger(trained, colours, tmp_path, cli):
    keys = {"data.source": str(colours), "data.image_size": 8, "runtime.tensorboard": False}
    config = vit_jax.load_config("linear_probe", keys | {"init_from": str(trained)})
    vit_jax.train(config, tmp_path / "probe")
    cli("export", tmp_path / "probe", "--format=safetensors", f"--out={tmp_path}/export")
    Image.new("RGB", (8, 8), "yellow").save(stranger := tmp_path / "yellow.png")
    known = colours / "train/red/1.png"
    lines = [
        cli("predict", tmp_path / x, known, stranger, "--json")[1] for x in ("probe", "export")
    ]
    assert lines[0] == lines[1]
    assert [json.loads(line)["familiar"] for line in lines[0].splitlines()] == [True, False]
    assert not vit_jax.load(tmp_path / "probe").predict(stranger).familiar
    assert not hasattr(vit_jax.load(trained).predict(stranger), "familiar")
