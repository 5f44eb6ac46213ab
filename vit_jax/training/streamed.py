"""`streamed.safetensors`: what a run has found in a large split, which it reads only as it trains.

It has an entry for each example. From it come the images that the model has seen, and the counts
of those that were left out, however often the run was stopped and on however many hosts it ran.
"""

from pathlib import Path

import numpy as np

from vit_jax.data.large_split import LargeSplit
from vit_jax.runtime import hosts
from vit_jax.workdir.metadata import read_arrays, write_arrays

STREAMED_FILE = "streamed.safetensors"


class StreamRecord:
    def __init__(self, split: LargeSplit, workdir: Path, *, resuming: bool) -> None:
        self.split, self.file = split, workdir / STREAMED_FILE
        is_stored = resuming and hosts.is_primary() and self.file.is_file()
        split.resume(read_arrays(self.file)["hashes"] if is_stored else None)
        self._shared = np.zeros_like(split.hashes)

    def agree(self) -> None:
        """Tells every host what the others have found since the last call."""
        hashes = self.split.hashes.copy()  # The readers' threads go on.
        rows = np.flatnonzero(hashes != self._shared)
        for data in hosts.from_all(np.stack([rows.astype(np.uint64), hashes[rows]]).tobytes()):
            theirs, found = np.frombuffer(data, np.uint64).reshape(2, -1)
            self.split.merge(theirs, found)
            self._shared[theirs] = np.maximum(self._shared[theirs], found)

    def write(self) -> None:
        write_arrays(self.file, {"hashes": self.split.hashes.copy()})
