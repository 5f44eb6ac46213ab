"""How a feature takes part in the loop: at its start, a log, an evaluation, a checkpoint, its end.

Each callback keeps its own state. What must outlast a resume, it adds to the checkpoint's record,
and reads back from `run.record`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vit_jax.training.state import TrainState


@dataclasses.dataclass(frozen=True)
class Run:
    """Where an experiment trains, and where it goes on from."""

    workdir: Path
    record: Mapping[str, Any]  # The newest checkpoint's totals. A new run has none.
    steps: range  # The steps that are still to be taken.
    first_length: Mapping[str, int]  # After --extend, the key and value of the length before it.
    planned_steps: int  # The run's length before any --extend.
    brief: bool  # A sweep's runs print and draw less.
    started: float  # When the command began, by `time.perf_counter`.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What is about to be saved."""

    step: int
    state: TrainState
    model: dict[str, Any]  # The weights that `load` will give.
    record: dict[str, Any]  # The run's totals, which are stored as JSON.
    # The first host calls these on the saving thread, before it writes the checkpoint itself.
    write_first: tuple[Callable[[], None], ...] = ()


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a finished run has come to."""

    step: int
    model: dict[str, Any]  # The weights that `load` will give, on the devices.
    results: dict[str, Any]  # The content of `results.json`.


class Callback:
    """Every method does nothing until it is overridden. Every host calls each of them."""

    def __init__(self, experiment: Any, run: Run) -> None:
        self.experiment = experiment  # A `PreparedExperiment`.
        self.run = run

    def on_start(self, state: TrainState) -> None:
        """Called when the step has been compiled, before the loop."""

    def on_log(self, line: dict[str, Any]) -> None:
        """Receives each line of `metrics.jsonl`."""

    def on_evaluation(self, step: int, state: TrainState, scores: dict[str, float]) -> None:
        """Receives the latest epoch's training metrics and the new held-out scores."""

    def has_finished(self) -> bool:
        """Returns True to end the run before its last step, with results."""
        return False

    def failure(self) -> str:
        """Returns a cause for which the run must save and stop, to be resumed once it is fixed."""
        return ""

    def on_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint

    def on_end(self, outcome: Outcome) -> Outcome:
        return outcome

    def close(self) -> None:
        """Called last, however the run has ended."""


MakeCallback = Callable[[Any, Run], Callback]  # A subclass, or a `functools.partial` of one.


@contextlib.contextmanager
def opened(experiment: Any, run: Run) -> Iterator[list[Callback]]:
    """Makes the experiment's callbacks for one run, and closes them after it."""
    with contextlib.ExitStack() as stack:
        callbacks = (make(experiment, run) for make in experiment.callbacks)
        yield [stack.enter_context(contextlib.closing(callback)) for callback in callbacks]
