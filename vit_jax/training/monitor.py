"""Watches the loop: adds up its metrics, keeps its time, and says what is due after each step."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from clu.metrics import Average
from tqdm import tqdm

from vit_jax.data.loader import Batch
from vit_jax.messages import Diverged, InputError, progress_bar
from vit_jax.runtime import hosts
from vit_jax.runtime.signals import Interrupted, deferred_signals
from vit_jax.tasks.task import Metrics
from vit_jax.training.callbacks import Callback, Run
from vit_jax.training.objective import NORMS
from vit_jax.training.prepared import PreparedExperiment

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
    scores: dict[str, float] = dataclasses.field(default_factory=dict)  # The latest of each.
    gave_up_on: int = 0  # The planned number of steps, if a callback ended the run before it.


class Stopwatch:
    def __init__(self, started: float = 0.0) -> None:
        self._last = started or time.perf_counter()

    def lap(self) -> float:
        """Returns the seconds since the lap before."""
        before = self._last
        self._last = time.perf_counter()
        return self._last - before


class Monitor:
    def __init__(
        self,
        experiment: PreparedExperiment,
        run: Run,
        callbacks: list[Callback],
        bar: tqdm,
        signals: list[int],
    ) -> None:
        stored = {x.name for x in dataclasses.fields(Progress)} & run.record.keys()
        self._progress = Progress(**copy.deepcopy({name: run.record[name] for name in stored}))
        if run.steps:
            self._progress.gave_up_on = 0
            self._progress.training_seconds += experiment.loader.split.seconds
        self.step = self._progress.step  # Unlike the totals, this includes a step in flight.
        self.interruption: BaseException | None = None  # Why the loop stopped before its end.
        self._experiment = experiment
        self._keys = experiment.config.train
        self._steps_per_epoch = experiment.loader.sampler.steps_per_epoch
        self._callbacks = callbacks
        self._bar = bar
        self._signals = signals
        self._running: list[Metrics] = []  # Of the steps that the devices may still be computing.
        self._held_out_scores: dict[str, float] = {}
        self._wall = Stopwatch(run.started)
        self._clock = Stopwatch()
        self._compile_seconds = experiment.step.compile_seconds

    @property
    def is_last_step(self) -> bool:
        return self.step == self._experiment.total_steps

    @property
    def evaluation_is_due(self) -> bool:
        period = self._keys.eval_every_epochs * self._steps_per_epoch
        return self.is_last_step or self._is_every(period)

    @property
    def log_is_due(self) -> bool:
        return self.evaluation_is_due or self._is_every(self._keys.log_every)

    @property
    def checkpoint_is_due(self) -> bool:
        return self._is_every(self._keys.checkpoint_every) or self._is_every(self._keys.keep_every)

    @property
    def latest_scores(self) -> dict[str, float]:
        """The latest epoch's training metrics, and the scores of the latest evaluation."""
        scores = self._progress.scores
        return {n: x for n, x in scores.items() if n.startswith("train_")} | self._held_out_scores

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batches, and times what the loop does between them."""
        if self._experiment.loader.streamed:
            from vit_jax.training.waits import noting_waits

            batches = noting_waits(batches, self._is_idle, len(self._experiment.step.indices))
        for batch in batches:
            yield batch
            self._progress.training_seconds += self._clock.lap()  # Logging and saving.

    def add_step(self, metrics: Metrics) -> None:
        progress = self._progress
        self.step += 1
        self._running.append(metrics)
        ends_an_epoch = self._is_every(self._steps_per_epoch)
        # One step stays in flight, so that the devices work while the next batch is read.
        needs_totals = self.log_is_due or self.checkpoint_is_due or ends_an_epoch
        self._collect(leaving=0 if needs_totals else 1)

        compiling = self._experiment.step.compile_seconds - self._compile_seconds
        self._compile_seconds += compiling
        seconds = self._clock.lap() - compiling
        progress.training_seconds += seconds
        progress.step_seconds += seconds
        if ends_an_epoch or self.is_last_step:
            progress.scores |= self._means(progress.this_epoch)
        if ends_an_epoch:  # Otherwise the sums stay, since --extend may go on with this epoch.
            progress.this_epoch = {}

    def add_scores(self, scores: dict[str, float]) -> None:
        self._held_out_scores = scores
        self._progress.scores |= scores
        self._clock.lap()  # Evaluation is not training time.

    def take_line(self) -> dict[str, Any]:
        """Returns a line for the log, with the means since the line before."""
        progress = self._progress
        progress.seconds += self._wall.lap()
        epoch = self.step / self._steps_per_epoch
        line = {"step": self.step, "epoch": epoch, "seconds": round(progress.seconds, 3)}
        learning_rate = self._experiment.step.optimizer.learning_rate(self.step - 1)
        if learning_rate is not None:
            line["learning_rate"] = learning_rate
        line |= self._means(progress.since_log)
        progress.since_log = {}
        self._bar.set_postfix_str(f"loss {line['train_loss']:.3f}", refresh=False)
        return line | self._held_out_scores if self.evaluation_is_due else line

    def must_stop(self) -> bool:
        """Says whether the loop ends here: by its last step, a callback or a signal."""
        total = self._experiment.total_steps
        if any(callback.has_finished() for callback in self._callbacks):
            self._progress.gave_up_on = total
        if self.is_last_step or self._progress.gave_up_on:
            return True
        # All hosts must stop at the same step, so several of them compare notes only at a log.
        if jax.process_count() > 1 and not self.log_is_due:
            return False
        saved = f"Stopped, and saved step {self.step} of {total}."
        (signal,) = hosts.largest(max(self._signals, default=0))
        if failure := "".join(callback.failure() for callback in self._callbacks):
            self.interruption = InputError(f"{saved} {failure}")
        elif signal:
            self.interruption = Interrupted(f"{saved} Run the same command to resume.", signal)
        return self.interruption is not None

    def record(self) -> dict[str, Any]:
        """Waits for every step so far, and returns a copy of the totals."""
        self._collect(leaving=0)
        self._progress.seconds += self._wall.lap()
        return dataclasses.asdict(self._progress)

    def _is_every(self, period: int) -> bool:
        return period > 0 and self.step % period == 0

    def _is_idle(self) -> bool:
        return bool(self._running) and self._running[-1]["loss"].total.is_ready()

    def _collect(self, leaving: int) -> None:
        """Waits for the devices to finish the oldest steps, and adds their metrics to the sums."""
        progress = self._progress
        while len(self._running) > leaving:
            metrics = jax.device_get(self._running.pop(0))
            progress.examples += len(self._experiment.loader.sampler.rows(progress.step))
            progress.step += 1
            self._bar.update()
            if not np.isfinite(metrics["loss"].total).all():
                raise diverged(f"The loss is {metrics['loss'].total} at step {progress.step}")
            for name, average in metrics.items():
                if np.isfinite(average.total).all():  # A metric may be undefined on some batch.
                    _add(progress.since_log, name, average)
                    _add(progress.this_epoch, name, average)

    def _means(self, sums: Sums) -> dict[str, float]:
        totals = {name: Average(np.array(total), np.array(n)) for name, (total, n) in sums.items()}
        norms = {name: totals.pop(name) for name in NORMS if name in totals}
        means = {"loss": totals["loss"].total / totals["loss"].count}
        means |= self._experiment.task.summarize(totals)
        in_order = {name: means[name] for name in totals if name in means} | means
        in_order |= {name: x.total / x.count for name, x in norms.items()}
        return {f"train_{name}": float(x) for name, x in in_order.items()}


def _add(sums: Sums, name: str, average: Average) -> None:
    total, count = sums.get(name, (0.0, 0.0))
    sums[name] = [
        np.add(total, average.total, dtype=float).tolist(),
        np.add(count, average.count, dtype=float).tolist(),
    ]


@contextlib.contextmanager
def monitored(
    experiment: PreparedExperiment, run: Run, callbacks: list[Callback]
) -> Iterator[Monitor]:
    """Shows the progress bar, and holds back a Ctrl-C until the loop has saved."""
    bar = progress_bar(
        total=run.steps.stop,
        initial=run.steps.start,
        unit=" steps",
        disable=not (run.steps and hosts.is_primary()),
        leave=not run.brief,
    )
    with bar, deferred_signals() as signals:
        monitor = Monitor(experiment, run, callbacks, bar, signals)
        yield monitor
        if monitor.interruption:
            raise monitor.interruption


def diverged(what: str) -> Diverged:
    return Diverged(
        f"{what}: training has diverged. The checkpoints from before are untouched. Start again in "
        "another --workdir with a lower optimizer.learning_rate, more optimizer.warmup_epochs, or "
        "optimizer.clip_norm=1."
    )
