"""Fine-tuning beside a probe: what the probe decides, and which of the two becomes the model."""

import dataclasses
import json
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.support import assert_close, ctrl_c_at, save, write_colours
from tests.transfer.test_probe import write_spots
from tests.transfer.test_transfer import config
from vit_jax.export import export
from vit_jax.messages import InputError
from vit_jax.training.build import prepare
from vit_jax.transfer import finetuning, probe_run

pytestmark = pytest.mark.slow
KEYS = {"transfer.from_probe": True, "transfer.lora_rank": 2, "data.group": "none"}


def write_splits(root, write):
    for seed, (split, count) in enumerate({"train": 60, "val": 54, "test": 12}.items()):
        write(root / split, count, seed + 10)
    return root


@pytest.fixture(scope="module")
def hues(tmp_path_factory):
    def write(folder, count, seed):
        write_colours(folder, count // 3, seed)

    return write_splits(tmp_path_factory.mktemp("hues"), write)


def test_flips_are_allowed_only_where_they_keep_the_label(deep, hues, tmp_path):
    def flip(data):
        return prepare(config("finetune", data, deep, KEYS)).augment.augmentation.flip

    def write_skies(folder, count, seed):
        """The upper half is bright in one class, and the lower half in the other."""
        random = np.random.default_rng(seed)
        for number in range(count):
            pixels = random.integers(0, 130, (8, 8, 3))
            pixels[:4] += 120
            name = ("up", "down")[number % 2]
            pixels = pixels[::-1] if name == "down" else pixels
            save(Image.fromarray(np.uint8(pixels)), folder / name / f"{number}.png")

    assert flip(hues) == "dihedral"
    assert flip(write_splits(tmp_path / "skies", write_skies)) == "random"
    assert flip(write_splits(tmp_path / "spots", write_spots)) == "none"


@pytest.mark.parametrize(
    ("blocks", "depth", "trained"),
    [("first half", 2, "01"), ("first three quarters", 3, "012"), ("last half", 4, "23")],
)
def test_only_the_chosen_blocks_are_trained(blocks, depth, trained, deep, hues):
    with mock.patch.object(finetuning, "find", return_value=finetuning.Findings(blocks=blocks)):
        run = prepare(config("finetune", hues, deep, KEYS))
    assert run.model.module.depth == depth
    names = {name.split("/")[1] for name in run.step.shapes.params}
    assert names == {"head", *(f"block_{number}" for number in trained)}
    scales = {run.model.learning_rate_scales[name] for name in run.step.shapes.params}
    assert scales == {2 if blocks == "first half" else 1}


def test_a_probe_that_is_not_beaten_is_the_model(deep, tmp_path, cli):
    data = write_splits(tmp_path / "data", write_spots)
    sizes = {"transfer.image_size": 4, "transfer.probe_size": 8, "init_from": tmp_path / "start"}
    imported = vit_jax.load(deep)  # Without a config, it counts as an imported checkpoint.
    imported.metadata = dataclasses.replace(imported.metadata, config={})
    export(imported, "safetensors", tmp_path / "start")
    keys = KEYS | sizes | {"optimizer.learning_rate": 1e-9, "train.epochs": 1}
    results = vit_jax.train(config("finetune", data, deep, keys), run := tmp_path / "run")
    of_probe = vit_jax.train(
        config("classify", data, deep, {"data.group": "none"}), tmp_path / "classify"
    )

    assert (results["best_step"], results["model"]) == (0, "first_probe")
    for name in ("val_accuracy", "val_loss", "test_accuracy", "test_loss"):
        assert results[name] == pytest.approx(of_probe[name], abs=1e-3)
    model = vit_jax.load(run)
    assert model.preprocessing.size == (8, 8)
    assert_close(model.weights, vit_jax.load(tmp_path / "classify").weights, 1e-3)
    assert json.loads(cli("evaluate", run, "--json")[1])["accuracy"] == results["test_accuracy"]
    assert cli("report", run, f"--out={tmp_path}/report.html")[0] == 0
    assert cli("export", run, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0
    with pytest.raises(InputError, match=r"transfer\.probe_size"):
        vit_jax.train(config("finetune", data, deep, keys | {"transfer.probe_size": 12}), run)


def test_a_fine_tuned_model_that_wins_is_calibrated_and_resumes_with_no_probe(deep, hues, tmp_path):
    recipe = config("finetune", hues, deep, KEYS | {"train.label_smoothing": 0.5})
    weak = {"val_accuracy": 0.5, "val_loss": 1.0}
    with mock.patch("vit_jax.transfer.probe.Probe.scores", return_value=weak), ctrl_c_at(4):
        vit_jax.train(recipe, tmp_path)
    with mock.patch.object(probe_run, "fit_probe", side_effect=AssertionError):
        results = vit_jax.train(recipe, tmp_path)

    assert "model" not in results
    assert results["training_precision"] == "float32"  # This model is too narrow to gain.
    assert (results["start_val_accuracy"], results["val_accuracy"]) == (0.5, 1)
    model = vit_jax.load(tmp_path)
    assert model.module.lora_rank == 2
    for split in ("val", "test"):
        loss = model.evaluate(split=split)["loss"]
        assert loss == pytest.approx(results[f"{split}_loss"], rel=1e-3)
    # Smoothing alone would hold the probabilities to 2/3.
    assert 0.95 < model.predict(hues / "test/red/0.png").probabilities[0] < 0.999


def test_with_too_little_data_the_run_says_so_first_and_is_a_probe(deep, tmp_path, capsys):
    data = write_colours(tmp_path / "data", 8, seed=3)
    with mock.patch.object(probe_run, "fit_probe", side_effect=AssertionError):
        prepare(config("finetune", data, deep, KEYS))
    assert "too few images to fine-tune" in capsys.readouterr().err
    results = vit_jax.train(config("finetune", data, deep, KEYS), tmp_path / "run")
    of_probe = vit_jax.train(config("classify", data, deep, {"data.group": "none"}), tmp_path / "b")
    assert (results["folds"], results["val_loss"]) == (5, pytest.approx(of_probe["val_loss"]))
    assert vit_jax.train(config("finetune", data, deep, KEYS), tmp_path / "run") == results
