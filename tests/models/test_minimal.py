"""`examples/minimal.py` starts, computes and learns as the package does with `mini_vit`."""

import ast
import json
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from PIL import Image

import vit_jax
from examples import minimal
from tests.support import ROOT, assert_close

FILE = ROOT / "examples" / "minimal.py"
STEPS = 5  # The first is the warm-up, and the others decay.


def as_minimal(weights):
    """Returns the package's weights as the file's, whose patch embedding is a plain matrix."""
    weights = weights | {"params/patches/kernel": weights["params/patches/kernel"].reshape(48, -1)}
    return unflatten_dict(weights, sep="/")["params"]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """The package's run on one batch of 20 images: its first and last model, and its losses."""
    root = tmp_path_factory.mktemp("minimal")
    pixels = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        folder = root / "images" / ("train" if number < 20 else "test") / f"class_{number % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    keys = {
        "data.source": root / "images",
        "train.batch_size": 20,
        "train.steps": STEPS,
        "train.log_every": 1,
        "train.eval_every_epochs": 0,
        "augment.crop_padding": 0,
        "augment.flip": "none",
        "runtime.devices": 1,
        "runtime.tensorboard": False,
    }
    frozen = keys | {"optimizer.learning_rate": 1e-30}  # This run ends with its first weights.
    vit_jax.train(vit_jax.load_config("mini_vit", frozen), root / "first")
    vit_jax.train(vit_jax.load_config("mini_vit", keys), root / "last")
    first = vit_jax.load(root / "first")
    lines = map(json.loads, (root / "last" / "metrics.jsonl").read_text().splitlines())
    return types.SimpleNamespace(
        first=first,
        last=vit_jax.load(root / "last"),
        losses=[line["train_loss"] for line in lines if "train_loss" in line],
        images=first.preprocessing.normalize(pixels[:20]),
        labels=np.arange(20) % 10,
    )


@pytest.fixture(scope="module")
def own_run(package):
    """The file's run from the same weights on the same batch: its last weights, and its losses."""
    state = minimal.TrainState.create(
        apply_fn=None,
        params=as_minimal(package.first.weights),
        tx=minimal.make_optimizer(STEPS, steps_per_epoch=1),
    )
    losses = []
    for _ in range(STEPS):
        state, loss = minimal.train_step(state, package.images, package.labels)
        losses.append(float(loss))
    return types.SimpleNamespace(params=state.params, losses=losses)


def test_the_file_imports_nothing_from_the_package():
    nodes = ast.walk(ast.parse(FILE.read_text()))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [line for line in imports if "vit_jax" in line]


def test_the_recipe_is_that_of_the_config():
    config = vit_jax.load_config("mini_vit")
    assert config.train.epochs == minimal.EPOCHS
    assert config.train.batch_size == minimal.BATCH_SIZE
    assert config.optimizer.learning_rate == minimal.LEARNING_RATE
    assert config.optimizer.weight_decay == minimal.WEIGHT_DECAY
    assert config.augment.crop_padding == minimal.CROP_PADDING


@pytest.mark.slow
def test_the_initial_values_are_drawn_like_the_packages(package):
    own = jax.jit(minimal.initial_params)(jax.random.key(0))
    theirs = as_minimal(package.first.weights)
    assert_close(own["positions"][:, 1:], theirs["positions"][:, 1:])
    for params in (own, theirs):
        attn = params["block_3"]["attn"]
        assert_close(attn["key"]["kernel"], attn["query"]["kernel"])
        assert_close(attn["out"]["kernel"], -0.4 * attn["value"]["kernel"].T)
    assert_close(jax.tree.map(np.std, own), jax.tree.map(np.std, theirs), 5e-3)


@pytest.mark.slow
def test_the_logits_are_the_packages(package):
    model = package.last
    expected = jax.jit(lambda x: model.module.apply(model.variables, x, train=False))
    actual = jax.jit(minimal.ViT().apply)({"params": as_minimal(model.weights)}, package.images)
    assert_close(actual, expected(package.images))


@pytest.mark.slow
def test_the_losses_are_the_packages(package, own_run):
    np.testing.assert_allclose(own_run.losses, package.losses, rtol=1e-4)


@pytest.mark.slow
def test_the_updates_are_the_packages(package, own_run):
    first = flatten_dict(as_minimal(package.first.weights), sep="/")
    last = flatten_dict(as_minimal(package.last.weights), sep="/")
    for name, own in flatten_dict(own_run.params, sep="/").items():
        if "key/bias" not in name:  # Its gradient is only rounding, which Adam magnifies.
            error = np.linalg.norm(own - last[name]) / np.linalg.norm(last[name] - first[name])
            assert error < 2e-3, name  # Without weight decay, a matrix's would be over 4e-3.


@pytest.mark.slow
def test_the_command_trains_scores_and_saves(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, FILE, "--steps=1", "--data=digits"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("step 1 of 1: train loss 2.")
    (checkpoint,) = tmp_path.glob("mini_vit_*/params")
    params = minimal.ocp.StandardCheckpointer().restore(checkpoint)
    assert sum(x.size for x in jax.tree.leaves(params)) == 809_354
