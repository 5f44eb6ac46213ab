"""`classify` and the other probes: what they choose, what they store, and how they are scored."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import vit_jax
from tests.support import (
    ROOT,
    assert_close,
    assert_equal,
    random_variables,
    save,
    scene,
    write_colours,
)
from tests.transfer.test_transfer import config
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.image_runner import pick_outputs
from vit_jax.messages import InputError
from vit_jax.models import ViT
from vit_jax.models.clip import ClipViT
from vit_jax.training.build import prepare
from vit_jax.transfer import probe, solver
from vit_jax.transfer.probe import fit_probe
from vit_jax.workdir.modules import spec_of

SIZES = {"patch_size": 4, "width": 8, "depth": 2, "num_heads": 2}


def write_spots(folder, count, seed=0):
    """Each image has a bright patch in two corners, and its class says in which two."""
    random = np.random.default_rng(seed)
    for number in range(count):
        pixels = random.integers(0, 130, (8, 8, 3))
        pixels[:4, :4] += 120
        pixels[4:, 4:] += 120
        name = ("falling", "rising")[number % 2]
        pixels = pixels[:, ::-1] if name == "rising" else pixels
        save(Image.fromarray(np.uint8(pixels)), folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def spots(deep, tmp_path_factory):
    root = tmp_path_factory.mktemp("spots")
    for seed, split in enumerate(("train", "test")):
        write_spots(root / "data" / split, 40, seed)
    recipe = config("classify", root / "data", deep, {"data.group": "none"})
    return root / "run", vit_jax.train(recipe, root / "run")


@pytest.fixture(scope="module")
def arbitrary(deep, tmp_path_factory):
    """A cross-validated probe of images whose labels mean nothing."""
    folder = tmp_path_factory.mktemp("arbitrary")
    for number in range(60):
        save(scene(number, 8), folder / "ab"[number % 2] / f"{number}.png")
    return prepare(config("classify", folder, deep, {"data.group": "none"}))


def refitted(run, labels):
    run.data.splits["train"].labels[:] = labels
    return fit_probe(run.config, run.task, run.data, run.features)


@pytest.mark.slow
def test_the_grid_is_chosen_where_the_layout_decides(spots):
    run, results = spots
    assert results["features"] == "a 2x2 grid from blocks 2 and 3"
    assert results["test_accuracy"] == 1
    model = vit_jax.load(run)
    assert not any("block_3" in name for name in model.weights)
    assert model.evaluate()["loss"] == pytest.approx(results["test_loss"], abs=1e-3)


@pytest.mark.slow
def test_the_chosen_model_is_an_ordinary_one(spots, cli, tmp_path):
    run = spots[0]
    image = run.parent / "data/train/rising/1.png"
    answer = json.loads(cli("predict", run, image, "--json")[1])
    assert (answer["labels"][0], answer["familiar"]) == ("rising", True)
    assert vit_jax.load(run).embed(image).shape == (32,)
    assert cli("explain", run, image, f"--out={tmp_path}/explain.html")[0] == 0
    assert cli("report", run, f"--out={tmp_path}/report.html")[0] == 0
    assert cli("export", run, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0
    assert json.loads(cli("predict", tmp_path / "export", image, "--json")[1]) == answer
    status, _, said = cli("export", run, "--format=transformers", f"--out={tmp_path}/other")
    assert (status, "a head that reads several blocks" in said) == (2, True)


@pytest.mark.slow
def test_the_chosen_model_exports_to_onnx(spots, cli, tmp_path):
    pytest.importorskip("jax2onnx", reason="needs the onnx extra")
    flags = ("--format=onnx", "--familiarity", f"--out={tmp_path}/model.onnx")
    status, _, said = cli("export", spots[0], *flags)  # An export checks itself against the model.
    assert status == 0, said


@pytest.mark.slow
def test_a_run_can_start_from_the_chosen_model(spots, colours):
    model = prepare(config("finetune", colours, spots[0])).model.module
    assert (model.depth, model.head_blocks, model.num_classes) == (3, (), 3)


@pytest.mark.slow
def test_arbitrary_labels_score_chance_whatever_is_chosen(arbitrary):
    train = arbitrary.data.splits["train"]
    folds = train.examples.columns["fold"]
    accuracies, choices = [], set()
    for seed in range(20):
        random = np.random.default_rng(seed)
        labels = np.zeros(60, int)
        for fold in range(5):  # As in a run, each fold has as many of each class.
            labels[folds == fold] = random.permutation(12) % 2
        found = refitted(arbitrary, labels)
        accuracies.append((found.out_of_fold.outputs.argmax(axis=1) == labels).mean())
        choices.add(found.chosen)
    assert len(choices) > 2
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.04)  # Its standard error is 0.015.


@pytest.mark.slow
def test_a_folds_outputs_owe_nothing_to_its_labels(arbitrary):
    folds = arbitrary.data.splits["train"].examples.columns["fold"]
    labels = np.arange(60) % 2
    before = refitted(arbitrary, labels).out_of_fold.outputs
    after = refitted(arbitrary, np.where(folds == 2, 1 - labels, labels)).out_of_fold.outputs
    assert_equal(after[folds == 2], before[folds == 2])
    assert np.abs(after - before)[folds != 2].max() > 0.01


@pytest.mark.slow
def test_past_the_sample_only_the_chosen_features_are_computed(spots, deep, monkeypatch):
    monkeypatch.setattr(probe, "MAX_FOR_CHOOSING", 20)
    monkeypatch.setattr(solver, "MAX_RANK", 25)
    run = prepare(config("classify", spots[0].parent / "data", deep, {"data.group": "none"}))
    found = run.probe
    assert found.scores(run.task, run.data.splits)["test_accuracy"] == 1
    hashes = run.data.splits["train"].hashes
    counts = {tap: int(file.has(hashes).sum()) for tap, file in run.features._files.items()}
    kept = {*found.chosen.taps, *found.chosen.summary}
    assert {counts[tap] for tap in kept} == {40}
    assert {count for tap, count in counts.items() if tap not in kept and tap.block >= 0} == {20}


@pytest.mark.slow
def test_a_killed_probe_is_solved_again(spots, deep, tmp_path):
    run = shutil.copytree(spots[0], tmp_path / "run")
    (run / "results.json").unlink()
    recipe = config("classify", spots[0].parent / "data", deep, {"data.group": "none"})
    assert vit_jax.train(recipe, run)["test_loss"] == pytest.approx(spots[1]["test_loss"])
    assert_close(vit_jax.load(run).weights, vit_jax.load(spots[0]).weights)
    with pytest.raises(InputError, match="holds a different run"):
        vit_jax.train(config("linear_probe", spots[0].parent / "data", deep), run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "vit",
    [
        ViT(0, pool="attention", registers=1, **SIZES),
        ClipViT(0, projection=6, **SIZES),
        ViT(3, distill_token=True, positions="rope", **SIZES),
    ],
)
def test_every_kind_of_vit_gives_the_features_that_its_stored_head_reads(
    vit, deep, spots, tmp_path
):
    start = vit_jax.load(deep)
    variables = random_variables(vit, np.zeros((1, 8, 8, 3), "f"), train=False)
    metadata = dataclasses.replace(
        start.metadata, model=spec_of(vit), config={}, class_names=list("abc")[: vit.num_classes]
    )
    weights = flatten_dict(variables, sep="/")
    vit_jax.save(Classifier(vit, weights, metadata, start.task), tmp_path / "start")
    keys = {"data.group": "none", "data.image_size": 8}
    run = prepare(config("classify", spots[0].parent / "data", tmp_path / "start", keys))
    found = run.probe
    runner = run.features.runner.with_model(found.module, found.weights)
    assert len(found.losses) == 5
    assert_close(runner.run(pick_outputs, run.data.splits["train"]), found.train_outputs, 0.05)


@pytest.mark.slow
def test_a_class_that_is_one_group_is_still_learned(trained, tmp_path):
    for name, count in (("red", 12), ("blue", 4)):
        write_colours(tmp_path, count, classes=[name])
    keys = {"data.group": "folder", "data.hold_out": False}
    run = prepare(config("linear_probe", tmp_path, trained, keys))
    assert run.probe.scores(run.task, run.data.splits)["train_accuracy"] == 1


@pytest.mark.parametrize("key", ["train.epochs", "optimizer.learning_rate", "train.batch_size"])
def test_a_key_of_training_is_refused(key, colours, trained):
    with pytest.raises(InputError, match=f"{key}=3.* would have no effect.*solved by a formula"):
        prepare(config("classify", colours, trained, {key: 3}))


@pytest.mark.slow
def test_a_task_with_its_own_loss_is_trained_on_cached_features(trained, tmp_path):
    for n in range(40):
        save(Image.new("RGB", (8, 8), (30 + 4 * n, 30, 220 - 4 * n)), tmp_path / f"{n}.png")
    (table := tmp_path / "ages.csv").write_text(
        "path,age\n" + "".join(f"{n}.png,{n / 2}\n" for n in range(40))
    )
    task = f"{ROOT / 'examples/regression.py'}:Regression"
    keys = {"task": task, "data.group": "none", "optimizer.learning_rate": 0.05}
    recipe = config("linear_probe", table, trained, keys | {"data.val_fraction": 0.25})
    assert "features" in prepare(recipe).loader.sample(np.zeros(1, int))
    assert vit_jax.train(recipe, tmp_path / "run")["val_loss"] < 0.2


@pytest.mark.slow
def test_a_sweep_compares_sets_of_features(spots, deep, cli, tmp_path):
    flags = [f"--config.init_from={deep}", f"--config.data.source={spots[0].parent / 'data'}"]
    flags += ["--config.data.group=none", "--vary=transfer.features=last,grid", "--seeds=1"]
    status, out, said = cli("sweep", "--config=classify", f"--workdir={tmp_path}", *flags)
    assert (status, "grid" in out) == (0, True), said
