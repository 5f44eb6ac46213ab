"""The training step alone, on one resident batch."""

import statistics
import time
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import harness
from vit_jax import load_config
from vit_jax.runtime import startup
from vit_jax.runtime.jaxprs import product_flops
from vit_jax.runtime.kernels.table import KERNELS
from vit_jax.training.build import prepare
from vit_jax.training.objective import MicroBatch, Objective, StepOptions
from vit_jax.training.prepared import PreparedExperiment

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
    ("the reference implementation, on one device", {}, ()),
    ("+ micro-batches that stay in cache", {"runtime.micro_batch": 0}, ()),
    ("+ a device for each core", {"runtime.devices": 0}, ()),
    ("+ every product on XLA's fast kernel", {"runtime.fast_layers": True}, PRODUCTS),
    ("+ own gradients for LayerNorm, GELU and attention", {}, GRADIENTS),
    ("+ only the class token in the last block", {"model.skip_unread": True}, GRADIENTS),
]


class Run:
    """A compiled step, with its state and one resident batch."""

    def __init__(self, experiment: PreparedExperiment) -> None:
        self.experiment = experiment
        self.state = experiment.step.initial_state()
        self.batch = next(experiment.batches(range(1)))
        self.step()

    def step(self) -> float:
        started = time.perf_counter()
        self.state = jax.block_until_ready(self.experiment.step(self.state, self.batch))[0]
        return time.perf_counter() - started


def race(runs: list[Run], rounds: int) -> list[float]:
    """Each run's median seconds for a step, taking turns."""
    seconds = [[run.step() for run in runs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*seconds, strict=True)]


def compare(rounds: int = 9) -> list[float]:
    """Prints the table, and returns each row's FLOPs for one image."""
    startup.start(load_config("mini_vit").runtime)
    overrides = dict(PLAIN)
    runs = []
    flops = []
    for _, changes, allowed in ROWS:
        overrides |= changes
        fast = [f for f in KERNELS["cpu"] if f"{f.layer.__name__}.{f.method}" in allowed]
        with mock.patch.dict(KERNELS, cpu=fast):
            experiment = prepare(load_config("mini_vit", overrides))
            runs.append(Run(experiment))
            flops.append(flops_per_image(experiment))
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


def flops_per_image(experiment: PreparedExperiment) -> float:
    """A backward pass costs twice a forward pass."""
    step = experiment.step
    batch = experiment.loader.sample(np.arange(2))
    batch["images"] = experiment.data.preprocessing.normalize(batch["pixels"])

    def forward(state: Any) -> Any:
        options = StepOptions(skip_unread=step.placement.layers.skip_unread)
        objective = Objective(experiment.model.module, experiment.task, state, options)
        return objective.forward(state.params, MicroBatch(batch, jax.random.key(0), {})).values

    with step.placement.layers.applied():
        return 3 * product_flops(jax.make_jaxpr(forward)(step.shapes)) / 2


def techniques() -> None:
    """What each CPU technique gives: Mini-ViT's step on one resident batch, adding one at a time.

    python -m benchmarks.steps techniques
    """
    compare()


def costs() -> None:
    """What DeiT's whole augmentation, and Muon, add to the time of Mini-ViT's step.

    python -m benchmarks.steps costs
    """
    augment = {f"augment.{key}": value for key, value in load_config("deit").augment.items()}
    variants = {
        "`mini_vit`": {},
        "with all of `deit`'s augmentation": augment,
        "with Muon": {"optimizer.name": "muon"},
    }
    small = {"data.source": "digits", "data.train_limit": 1280}
    runs = [Run(prepare(load_config("mini_vit", small | changes))) for changes in variants.values()]
    seconds = race(runs, rounds=21)
    harness.print_table(
        ["step", "time"],
        [[name, f"{each / seconds[0]:.2f}"] for name, each in zip(variants, seconds, strict=True)],
    )


if __name__ == "__main__":
    harness.choose(techniques, costs)
