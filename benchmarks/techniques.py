"""What each CPU technique gives: Mini-ViT's step on one resident batch, adding one at a time.

python -m benchmarks.techniques
"""

import statistics
import time
from typing import Any
from unittest import mock

import jax

from benchmarks import harness
from vit_jax import experiment, load_config
from vit_jax.runtime import layers, startup
from vit_jax.training.trainer import Trainer

PLAIN = {
    "data.source": "digits",
    "data.train_limit": 1280,
    "runtime.devices": 1,
    "runtime.micro_batch": 128,
    "runtime.fast_layers": False,
    "model.skip_unread": False,
}
PRODUCTS = ("Dense.__call__", "Conv.__call__")
GRADIENTS = (*PRODUCTS, "LayerNorm.__call__", "Mlp.activate", "Attention.attend")
# Each row's name, the config keys that it changes, and the fast layers that it may use.
ROWS: list[tuple[str, dict[str, Any], tuple[str, ...]]] = [
    ("the model files as they read, on one device", {}, ()),
    ("+ micro-batches that stay in cache", {"runtime.micro_batch": 0}, ()),
    ("+ a device for each core", {"runtime.devices": 0}, ()),
    ("+ every product on XLA's fast kernel", {"runtime.fast_layers": True}, PRODUCTS),
    ("+ own gradients for LayerNorm, GELU and attention", {}, GRADIENTS),
    ("+ only the class token in the last block", {"model.skip_unread": True}, GRADIENTS),
    ("+ no keys and values in the last block", {}, (*GRADIENTS, "Attention.__call__")),
]


class Run:
    """A compiled step, with its state and one resident batch."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.state = trainer, trainer.start()
        self.batch = next(trainer.batches(range(1)))
        self.step()

    def step(self) -> float:
        started = time.perf_counter()
        self.state = jax.block_until_ready(self.trainer.step(self.state, self.batch))[0]
        return time.perf_counter() - started


def race(runs: list[Run], rounds: int) -> list[float]:
    """Each run's median seconds for a step, taking turns."""
    seconds = [[run.step() for run in runs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*seconds, strict=True)]


def compare(rounds: int = 9) -> list[float]:
    """Prints the table, and returns each row's FLOPs for one image."""
    startup.start(load_config("mini_vit").runtime)
    overrides, runs, flops = dict(PLAIN), [], []
    for _, changes, allowed in ROWS:
        overrides |= changes
        fast = {k: v for k, v in layers.FAST["cpu"].items() if f"{k[0].__name__}.{k[1]}" in allowed}
        with mock.patch.dict(layers.FAST, cpu=fast):
            trainer = experiment.prepare(load_config("mini_vit", overrides))
            runs.append(Run(trainer))
            flops.append(flops_per_image(trainer))
    speeds = [128 / seconds for seconds in race(runs, rounds)]
    harness.print_table(
        ["step", "MFLOP an image", "images/s", "times the row above"],
        [
            [name, f"{each / 1e6:.0f}", f"{speed:.0f}", f"{speed / before:.2f}"]
            for (name, *_), each, speed, before in zip(
                ROWS, flops, speeds, [speeds[0], *speeds], strict=False
            )
        ],
    )
    return flops


def flops_per_image(trainer: Trainer) -> float:
    """A backward pass costs twice a forward pass."""
    task: Any = trainer.task
    image = jax.ShapeDtypeStruct((1, *task.preprocessing.size, 3), "float32")
    with trainer.placement.layers.applied():
        forward = jax.make_jaxpr(lambda v, x: task.module.apply(v, x, train=False))
        return 3 * harness.product_flops(forward(trainer.shapes.variables(), image))


if __name__ == "__main__":
    compare()
