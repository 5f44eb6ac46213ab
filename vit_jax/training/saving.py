"""Checkpoints in the background. The loop waits only until the arrays are off the devices.

Checking them, their checksums and the writing are a thread's work. The hosts tell each other how
that went when the loop calls `poll`, since only the main thread may exchange data between hosts.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from vit_jax.runtime import hosts
from vit_jax.training.callbacks import Callback, Checkpoint, Run
from vit_jax.training.monitor import diverged
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.state import TrainState
from vit_jax.workdir.checkpoints import Checkpoints, Record
from vit_jax.workdir.metadata import Weights


class Saver:
    """Writes one checkpoint at a time. Every host makes every call."""

    def __init__(
        self, experiment: PreparedExperiment, run: Run, thread: ThreadPoolExecutor
    ) -> None:
        self._experiment = experiment
        self._checkpoints = Checkpoints(run.workdir)
        self._thread = thread
        self._running: Future[Any] | None = None
        # What to write once every host has written its own part of the state.
        self._after_parts: Callable[[list[Record]], None] | None = None

    def save(
        self, state: TrainState, record: dict[str, Any], callbacks: list[Callback], *, wait: bool
    ) -> None:
        """Begins a checkpoint. Unless it is to `wait`, the loop goes on while that is written."""
        self.poll(wait=True)
        step = record["step"]
        checkpoint = Checkpoint(step, state, state.weights(), record)
        for callback in callbacks:
            checkpoint = callback.on_checkpoint(checkpoint)

        arrays = state.named_arrays()
        write_part = None
        if any(map(hosts.is_spread, arrays.values())):
            from vit_jax.training.saving_parts import split_off_part

            arrays, write_part = split_off_part(self._checkpoints, step, arrays, require_finite)
        model, whole = host_copies(checkpoint.model, arrays)
        record = checkpoint.record
        write_first = checkpoint.write_first

        def write(parts: list[Record]) -> None:
            if not hosts.is_primary():
                return
            require_finite(whole, step)
            for write_file in write_first:
                write_file()
            reference = self._experiment.reference.of(model)
            self._checkpoints.save(step, model, whole, record, reference, parts)

        if write_part:
            self._running = self._thread.submit(write_part)
            self._after_parts = write
        else:
            self._running = self._thread.submit(write, [])
        if wait:
            self.poll(wait=True)

    def poll(self, *, wait: bool = False) -> None:
        """Moves a checkpoint on if it can, and raises on every host what went wrong on any."""
        while running := self._running:
            if not wait and not all(hosts.on_all(running.done)):
                return
            after_parts = self._after_parts
            self._running = None
            self._after_parts = None
            results = hosts.on_all(running.result)
            if after_parts:
                self._running = self._thread.submit(after_parts, results)


@contextlib.contextmanager
def saving(experiment: PreparedExperiment, run: Run) -> Iterator[Saver]:
    """Waits for the thread at the end, so that nothing is written once the workdir is unlocked."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        yield Saver(experiment, run, thread)


def host_copies(*groups: dict[str, Any]) -> list[Weights]:
    """Copies arrays off the devices, each once, since the next step takes over their memory."""
    arrays = {id(x): x for group in groups for x in group.values()}
    for array in arrays.values():
        if isinstance(array, jax.Array) and not hosts.is_spread(array):
            array.copy_to_host_async()
    copies = {key: np.array(hosts.to_host(x)) for key, x in arrays.items()}
    return [{name: copies[id(x)] for name, x in group.items()} for group in groups]


def require_finite(arrays: Weights, step: int) -> None:
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise diverged(f"The weights are not finite at step {step}")
