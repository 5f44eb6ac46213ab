"""The running totals of a run. They are stored with each checkpoint, and go on after a resume."""

import dataclasses
import math
import time
from typing import Any

import jax

from vit_jax.jobs.job import Metrics
from vit_jax.messages import RunError

Sums = dict[str, list[float]]  # Each metric's total and count.


@dataclasses.dataclass
class Progress:
    step: int = 0
    examples: int = 0
    seconds: float = 0.0  # All wall time.
    training_seconds: float = 0.0  # Without start-up, compilation and evaluation.
    step_seconds: float = 0.0  # Also without the first decoding, logs and checkpoints.
    since_log: Sums = dataclasses.field(default_factory=dict)
    this_epoch: Sums = dataclasses.field(default_factory=dict)
    scores: dict[str, float] = dataclasses.field(default_factory=dict)  # The latest.
    start: dict[str, float] = dataclasses.field(default_factory=dict)  # Of a trained first model.
    best: dict[str, Any] = dataclasses.field(default_factory=dict)  # Its step, and its `val` score.
    waited: int = 0  # Evaluations since then.
    gave_up_on: int = 0  # The planned number of steps, if patience ran out before it.

    def add(self, metrics: Metrics, examples: int) -> None:
        """Counts one step. This waits for the devices to finish it."""
        self.step += 1
        self.examples += examples
        for name, average in jax.device_get(metrics).items():
            if not math.isfinite(average.total):
                if name != "loss":  # Not defined on this batch, which need not stop a run.
                    continue
                raise diverged(f"The {name} is {average.total} at step {self.step}")
            for sums in (self.since_log, self.this_epoch):
                total, count = sums.get(name, (0.0, 0.0))
                sums[name] = [total + float(average.total), count + float(average.count)]


def take_means(sums: Sums) -> dict[str, float]:
    """The training metrics' means. The sums start again from nothing."""
    means = {f"train_{name}": total / count for name, (total, count) in sums.items() if count}
    sums.clear()
    return means


class Diverged(RunError):
    pass


def diverged(what: str) -> Diverged:
    return Diverged(
        f"{what}: training has diverged. The checkpoints from before are untouched. Start again in "
        "another --workdir with a lower optimizer.learning_rate, more optimizer.warmup_epochs, or "
        "optimizer.clip_norm=1."
    )


class Stopwatch:
    def __init__(self, started: Any = None) -> None:
        self._last = started or time.perf_counter()

    def lap(self) -> float:
        """The seconds since the lap before."""
        before, self._last = self._last, time.perf_counter()
        return self._last - before
