"""Watches the loop: adds up its metrics, keeps its time, hears signals, and says what is due."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from clu.metrics import Average
from tqdm import tqdm

from vit_jax.data.loader import Batch
from vit_jax.data.threads import cores
from vit_jax.messages import Diverged, InputError, say
from vit_jax.runtime import hosts
from vit_jax.runtime.signals import Interrupted
from vit_jax.tasks.task import Metrics
from vit_jax.training.experiment import Experiment
from vit_jax.training.step import NORMS

Sums = dict[str, list[Any]]  # Each metric's total and count, as plain numbers or lists.


@dataclasses.dataclass
class Progress:
    """The running totals of a run. Each checkpoint stores them, so they go on after a resume."""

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
    defends_start: bool = False  # Whether that model stays unless training clearly beats it.
    waited: int = 0  # Evaluations since then.
    gave_up_on: int = 0  # The planned number of steps, if patience ran out before it.


class Monitor:
    def __init__(
        self,
        experiment: Experiment,
        progress: Progress,
        wall: "Stopwatch",
        bar: tqdm,
        signals: list[int],
    ) -> None:
        self.experiment, self.progress, self.wall = experiment, progress, wall
        self.bar, self.signals, self.keys = bar, signals, experiment.config.train
        self.step, self.stop_signal = progress.step, 0
        self._running: list[Metrics] = []  # Of the steps that the devices may still be computing.
        self._scores: dict[str, float] = {}
        self._clock = Stopwatch()
        self._has_unreadable = 0
        self._waits: Waits | None = Waits() if experiment.loader.streamed else None

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Gives the batches until the run's end, a signal, or the end of its patience."""
        total = self.experiment.total_steps
        # Each is fetched a step early, so that an unreadable image is known before it is needed.
        for batch, _ in itertools.pairwise(itertools.chain(self._timed(batches), [Batch()])):
            yield batch
            self.progress.training_seconds += self._clock.lap()  # Logging and saving.
            if self.progress.gave_up_on == total or self.is_last_step:
                return
            saved = f"Stopped, and saved step {self.step} of {total}."
            if self._has_unreadable:
                raise InputError(f"{saved} {self.experiment.unreadable()}")
            if self.stop_signal:
                raise Interrupted(f"{saved} Run the same command to resume.", self.stop_signal)

    def _timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Says once if the devices often have nothing to do while a batch is being read."""
        waiting = Stopwatch()
        for batch in batches:
            seconds = waiting.lap()
            if self._waits and self._running:
                is_idle = self._running[-1]["loss"].total.is_ready()
                if note := self._waits.add(seconds, is_idle, len(self.experiment.step.indices)):
                    say(note)
                    self._waits = None
            yield batch
            waiting.lap()

    def count(self, metrics: Metrics) -> None:
        self.step += 1
        self._running.append(metrics)
        # All hosts must stop at the same step, so they compare their signals when they log.
        if self.log_is_due or jax.process_count() == 1:
            own = max(self.signals, default=0), int(self.experiment.must_stop)
            self.stop_signal, self._has_unreadable = hosts.largest(*own)
        # One step stays in flight, so that the devices work while the next batch is read.
        in_flight = 0 if self.log_is_due or self.checkpoint_is_due or self._ends_an_epoch else 1
        while len(self._running) > in_flight:
            self._add(self._running.pop(0))

        step = self.experiment.step
        seconds, step.compile_seconds = self._clock.lap() - step.compile_seconds, 0.0
        self.progress.training_seconds += seconds
        self.progress.step_seconds += seconds
        self.progress.seconds += self.wall.lap()
        if self._ends_an_epoch:
            self.progress.scores |= self._take_means(self.progress.this_epoch)
        elif self.is_last_step:  # The epoch's sums stay, since --extend may go on with it.
            self.progress.scores |= self._take_means(dict(self.progress.this_epoch))

    def add_scores(self, scores: dict[str, float]) -> None:
        self._scores = scores
        self.progress.scores |= scores
        self.progress.seconds += self.wall.lap()
        self._clock.lap()  # Evaluation is not training time.

    def take_line(self) -> dict[str, Any]:
        """A line for the log, with the means since the last one."""
        epoch = self.step / self.experiment.loader.sampler.steps_per_epoch
        line = {"step": self.step, "epoch": epoch, "seconds": round(self.progress.seconds, 3)}
        if (
            learning_rate := self.experiment.step.optimizer.learning_rate(self.step - 1)
        ) is not None:
            line["learning_rate"] = learning_rate
        line |= self._take_means(self.progress.since_log) | (
            self._scores if self.evaluation_is_due else {}
        )
        self.bar.set_postfix_str(f"loss {line['train_loss']:.3f}", refresh=False)
        return line

    @property
    def is_last_step(self) -> bool:
        return self.step == self.experiment.total_steps

    @property
    def evaluation_is_due(self) -> bool:
        period = self.keys.eval_every_epochs * self.experiment.loader.sampler.steps_per_epoch
        return self.is_last_step or (period > 0 and self.step % period == 0)

    @property
    def log_is_due(self) -> bool:
        return self.evaluation_is_due or self.step % self.keys.log_every == 0

    @property
    def is_ending(self) -> bool:
        stops = self.stop_signal or self._has_unreadable or self.progress.gave_up_on
        return self.is_last_step or bool(stops)

    @property
    def checkpoint_is_due(self) -> bool:
        is_kept = self.keys.keep_every and self.step % self.keys.keep_every == 0
        return self.is_ending or is_kept or self.step % self.keys.checkpoint_every == 0

    @property
    def _ends_an_epoch(self) -> bool:
        return self.step % self.experiment.loader.sampler.steps_per_epoch == 0

    def _add(self, metrics: Metrics) -> None:
        """Waits for the devices to finish the oldest step, and adds its metrics to the sums."""
        progress = self.progress
        progress.examples += len(self.experiment.loader.sampler.rows(progress.step))
        progress.step += 1
        self.bar.update()
        for name, average in jax.device_get(metrics).items():
            if np.isfinite(average.total).all():
                for sums in (progress.since_log, progress.this_epoch):
                    pairs = zip(
                        sums.get(name, (0.0, 0.0)), (average.total, average.count), strict=True
                    )
                    sums[name] = [np.add(old, new, dtype=float).tolist() for old, new in pairs]
            elif name == "loss":  # Another metric may be undefined on a batch, and is left out.
                raise diverged(f"The loss is {average.total} at step {progress.step}")

    def _take_means(self, sums: Sums) -> dict[str, float]:
        totals = {name: Average(*map(np.array, pair)) for name, pair in sums.items()}
        sums.clear()
        ours = {n: x.total / x.count for n, x in totals.items() if n in ("loss", *NORMS)}
        means = ours | self.experiment.task.summarize(
            {n: x for n, x in totals.items() if n not in NORMS}
        )
        return {
            f"train_{name}": float(x)
            for name, x in (dict.fromkeys(sorted(totals, key=NORMS.__contains__)) | means).items()
            if x is not None
        }


def diverged(what: str) -> Diverged:
    return Diverged(
        f"{what}: training has diverged. The checkpoints from before are untouched. Start again in "
        "another --workdir with a lower optimizer.learning_rate, more optimizer.warmup_epochs, or "
        "optimizer.clip_norm=1."
    )


@dataclasses.dataclass
class Waits:
    """Judges stretches of steps, of at least `seconds_judged` of waiting, one after another."""

    steps: int = 0
    idle_steps: int = 0
    seconds: float = 0.0
    seconds_judged: ClassVar = 5.0

    def add(self, seconds: float, is_idle: bool, rows: int) -> str:
        """Takes the wait for one batch of so many rows, and gives a note if there is one."""
        self.steps, self.seconds = self.steps + 1, self.seconds + seconds
        self.idle_steps += is_idle and seconds > 1e-3
        if self.steps < 10 or self.seconds < self.seconds_judged:
            return ""
        fraction, each = self.idle_steps / self.steps, self.seconds / self.steps
        self.steps, self.idle_steps, self.seconds = 0, 0, 0.0
        note = (
            f"Note: the devices wait for data in {fraction:.0%} of the steps. A batch of {rows:,} "
            f"images comes {each:.2g} s late, on {cores()} core(s). Use more cores, a process for "
            "each device, a faster disk or smaller files."
        )
        return note if fraction > 0.5 else ""


class Stopwatch:
    def __init__(self, started: Any = None) -> None:
        self._last = started or time.perf_counter()

    def lap(self) -> float:
        """The seconds since the lap before."""
        before, self._last = self._last, time.perf_counter()
        return self._last - before
