"""`streamed.safetensors`: what a run has found in a large split, which it reads only as it trains.

The file has an entry for each example. From it come the images that the model has seen, and the
counts of those that were left out, however often the run was stopped and on however many hosts.
"""

import dataclasses
from typing import Any

import numpy as np

from vit_jax.datasets.large_split import LargeSplit
from vit_jax.messages import InputError, say
from vit_jax.runtime import hosts
from vit_jax.training.callbacks import Callback, Checkpoint, Outcome, Run
from vit_jax.training.state import TrainState
from vit_jax.workdir.metadata import read_arrays, write_arrays

STREAMED_FILE = "streamed.safetensors"


class RecordStream(Callback):
    def __init__(self, experiment: Any, run: Run) -> None:
        super().__init__(experiment, run)
        self._split: LargeSplit = experiment.data.large_split
        self._file = run.workdir / STREAMED_FILE
        is_stored = run.record.get("step") and hosts.is_primary() and self._file.is_file()
        self._split.resume(read_arrays(self._file)["hashes"] if is_stored else None)
        self._shared = np.zeros_like(self._split.hashes)  # What every host has been told.
        self._subjects = experiment.data.trained_on()

    def on_start(self, state: TrainState) -> None:
        if self.run.steps and (failure := self.failure()):  # The first batch has been read.
            raise InputError(failure)

    def failure(self) -> str:
        """Lists the images that cannot be read, on any host, unless they may be skipped."""
        must_stop = bool(self._split.problems) and not self.experiment.config.data.skip_unreadable
        if not hosts.largest(must_stop)[0]:
            return ""
        return (
            f"These images cannot be read:{''.join(hosts.on_all(self._split.report))}\nTo skip and "
            "count such images, run the same command with --config.data.skip_unreadable=true."
        )

    def on_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Writes the record first, so that no checkpoint has seen more than is on record."""
        self._tell_other_hosts()
        return dataclasses.replace(checkpoint, write_first=(*checkpoint.write_first, self._write))

    def on_end(self, outcome: Outcome) -> Outcome:
        left_out = self._split.left_out()
        if hosts.is_primary() and (count := left_out.get("copies_left_out")):
            say(f"Left {count:,} image(s) out of train, whose exact copies are held out.")
        if hosts.is_primary() and (count := left_out.get("unreadable_left_out")):
            say(f"Warning: skipped {count:,} image(s) that cannot be read.{self._split.report()}")
        return dataclasses.replace(outcome, results=outcome.results | left_out)

    def _tell_other_hosts(self) -> None:
        """Gives every host what the others have found since the last checkpoint."""
        hashes = self._split.hashes.copy()  # The loader's threads keep writing to the original.
        rows = np.flatnonzero(hashes != self._shared)
        for data in hosts.from_all(np.stack([rows.astype(np.uint64), hashes[rows]]).tobytes()):
            their_rows, found = np.frombuffer(data, np.uint64).reshape(2, -1)
            self._split.merge(their_rows, found)
            self._shared[their_rows] = np.maximum(self._shared[their_rows], found)

    def _write(self) -> None:
        write_arrays(self._file, {"hashes": self._split.hashes.copy()})
        self.experiment.data.seen(self._subjects).write(self.run.workdir)
