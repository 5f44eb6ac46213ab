"""What several test files share."""

import contextlib
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax

ROOT = Path(__file__).resolve().parent.parent
MAIN = [sys.executable, str(ROOT / "main.py")]
ON_GPU = shutil.which("nvidia-smi") is not None
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}
# Three steps an epoch on the `colours` fixture.
TINY = {
    "data.image_size": 8,
    "model.patch_size": 4,
    "model.width": 16,
    "model.depth": 1,
    "model.num_heads": 2,
    "augment.crop_padding": 1,
    "optimizer.learning_rate": 0.01,
    "train.epochs": 4,
    "train.batch_size": 10,
    "train.log_every": 2,
    "train.checkpoint_every": 5,
    "train.eval_every_epochs": 2,
    "runtime.devices": 1,
    "runtime.tensorboard": False,
}


def tiny_config(source, overrides=None):
    return vit_jax.load_config("mini_vit", TINY | {"data.source": source} | (overrides or {}))


def tiny_flags(source, workdir, overrides=None):
    values = TINY | {"data.source": source} | (overrides or {})
    overriding = [f"--config.{key}={value}" for key, value in values.items()]
    return ["--config=mini_vit", f"--workdir={workdir}", *overriding]


def write_colours(folder, each, seed=0, classes=COLOURS):
    random = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = random.integers(-25, 25, (8, 8, 3)) + COLOURS[name]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")
    return folder


def random_variables(module, *inputs, seed=0, **options):
    """Every parameter random, biases and norms too, so that no mistake hides behind a 0 or a 1."""
    random = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda *x: module.init(jax.random.key(0), *x, **options), *inputs)
    shapes.pop("outputs", None)

    def draw(path, x):
        values = random.normal(size=x.shape).astype(np.float32)
        if path[-1].key in ("scale", "var"):
            return 1 + 0.1 * values
        return values * (np.prod(x.shape[:-1]) ** -0.5 if path[-1].key == "kernel" else 0.2)

    return jax.tree.map(np.float32, jax.tree.map_with_path(draw, shapes))


def assert_close(actual, expected, tolerance=1e-5):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

    jax.tree.map(check, actual, expected)


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def last_state(workdir):
    from vit_jax.workdir.restoring import StoredCheckpoints

    return StoredCheckpoints(workdir).resume()[0]


def logged(workdir):
    """The metrics that must not depend on how a run was interrupted."""
    from vit_jax.workdir.runs import read_metrics

    return [{k: v for k, v in line.items() if k != "seconds"} for line in read_metrics(workdir)]


def snapshot(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}


@contextlib.contextmanager
def ctrl_c_at(step):
    """Expects a run that gets a Ctrl-C during this step."""
    from vit_jax.training.compiled import CompiledStep

    real = CompiledStep.__call__

    def interrupted(self, state, batch):
        if int(state.step) + 1 == step:
            signal.raise_signal(signal.SIGINT)
        return real(self, state, batch)

    stops = pytest.raises(KeyboardInterrupt, match=f"saved step {step} ")
    with mock.patch.object(CompiledStep, "__call__", interrupted), stops:
        yield


def splits_of(config, *needs, **more):
    """Which examples a config trains on, and which it holds out."""
    from vit_jax.config import typed
    from vit_jax.datasets.splitting import DataOptions, Needs, split_images

    return split_images(typed(DataOptions, config.data), Needs(*needs, **more))


def scene(seed, side=64):
    """A smooth image with some detail. No two seeds look alike."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def save(image, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, **options)


def name_a_source(monkeypatch, splits):
    """Registers these splits as the source `mine`."""
    from vit_jax import registry
    from vit_jax.data.sources import digits

    monkeypatch.setattr(digits, "open_mine", lambda *_: splits, raising=False)
    monkeypatch.setitem(registry.PACKAGED_SOURCES, "mine", "data.sources.digits:open_mine")


def loss_of(module, task, state, batch, key):
    """The summed loss of one micro-batch, with its count."""
    from vit_jax.training.objective import MicroBatch, Objective, StepOptions
    from vit_jax.training.step import total_loss

    objective = Objective(module, task, state, StepOptions())
    return total_loss(objective, state.params, MicroBatch(batch, key, {}))[1].metrics["loss"]


def flops_of(experiment, steps, planned):
    from vit_jax.training.flops import flop_counter

    return flop_counter(experiment, experiment.step.initial_state)(steps, planned)
