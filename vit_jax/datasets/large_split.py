"""A training split that is too large to read before the first step.

The images are checked as they stream by. In place of one that cannot be read, or that is a copy of
a held-out image, the batch gets the next example. So a batch is still a function of the seed and
the step. A mask on the loss would instead let the image into Mixup and BatchNorm's statistics.
"""

import dataclasses
from typing import Self

import numpy as np

from vit_jax.cache import digest
from vit_jax.data.bands import AnyImage
from vit_jax.data.decoding import DecodeOptions, quick_hash
from vit_jax.data.examples import Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.threads import in_parallel
from vit_jax.messages import InputError, UnreadableImage, listed

# Marks that `hashes` has in place of a quick hash. Where two hosts or threads disagree about an
# image, the larger entry counts.
NOT_READ = 0
COPY = 2**64 - 2
FAILED = 2**64 - 1
MAX_IN_A_ROW = 10_000  # How many examples are tried in place of one.


@dataclasses.dataclass(frozen=True)
class LargeSplit(ImageSplit):
    """A split whose `hashes` are filled in as its images are read."""

    held_out: frozenset[int] = frozenset()  # The quick hashes of the held-out images.
    problems: dict[int, str] = dataclasses.field(default_factory=dict)  # Each failure's cause.

    @classmethod
    def of(
        cls, examples: Examples, preprocessing: Preprocessing, held_out: list[ImageSplit]
    ) -> Self:
        examples = examples.read_with(**preprocessing.reading)
        quick_hashes: set[int] = set()
        for split in held_out:
            if split.details is not None:
                quick_hashes.update(split.details["quick_hash"].tolist())
        hashes = np.full(len(examples), NOT_READ, np.uint64)
        return cls(examples, preprocessing, hashes, None, 0.0, held_out=frozenset(quick_hashes))

    def open(self, row: int, reading: DecodeOptions) -> tuple[int, AnyImage]:
        """Returns the first row from `row` on that may be trained on, and its image."""
        for step in range(min(MAX_IN_A_ROW, len(self))):
            other = (int(row) + step) % len(self)
            try:
                image = self.examples.decode(self.examples.ids[other], reading)
            except UnreadableImage as error:
                self.hashes[other] = FAILED
                self.problems[other] = str(error)
                continue
            entry = int(self.hashes[other])
            if entry in (NOT_READ, FAILED):
                entry = quick_hash(image)
                if entry in self.held_out:
                    entry = COPY
                self.hashes[other] = max(entry, int(self.hashes[other]))
            if entry != COPY:
                return other, image
        raise InputError(
            f"From {self.examples.ids[row]} on, no image can be trained on: each one is a copy of "
            f"a held-out image, or cannot be read.{self.report()}"
        )

    def take(self, rows: np.ndarray) -> ImageSplit:
        """Reads these rows, and returns them or their replacements as an ordinary split."""
        reading = self.examples.reading
        rows = np.array(in_parallel(lambda row: self.open(row, reading)[0], list(rows)), int)
        return super().take(rows)

    def even_sample(self, max_pixels: int = 2**20) -> np.ndarray:
        count = max(16, max_pixels // int(np.prod(self.preprocessing.size)))
        # The images come from a few stretches, and so from few blocks.
        stretches = 16
        starts = np.linspace(0, len(self), stretches, endpoint=False, dtype=int)
        rows = (starts[:, None] + np.arange(count // stretches)) % len(self)
        return self.pixels(np.unique(rows))

    def fingerprint(self) -> str:
        """Hashes the source's index and which rows are used, since the pixels are not known."""
        names = "".join(id[id.rfind("/") :] for id in self.examples.ids)
        found = digest(sorted(self.examples.identities), names, self.labels)
        return f"{len(self)} images, index {found[:16]}"

    def resume(self, hashes: np.ndarray | None) -> None:
        """Goes on from what a run had found. The images that failed get another try."""
        self.hashes[:] = NOT_READ if hashes is None else hashes
        self.problems.clear()
        failed = np.flatnonzero(self.hashes == FAILED)
        self.hashes[failed] = NOT_READ
        self.take(failed)

    def merge(self, rows: np.ndarray, hashes: np.ndarray) -> None:
        """Adds what another host has found."""
        self.hashes[rows] = np.maximum(self.hashes[rows], hashes)

    def left_out(self) -> dict[str, int]:
        """Returns the counts for `results.json` that are not 0."""
        counts = {
            "copies_left_out": int((self.hashes == COPY).sum()),
            "unreadable_left_out": int((self.hashes == FAILED).sum()),
        }
        return {name: count for name, count in counts.items() if count}

    def report(self) -> str:
        """Lists the images that could not be read, each with the cause."""
        problems = self.problems.copy()  # The readers' threads may still add to it.
        return listed(f"{self.examples.ids[row]}: {why}" for row, why in problems.items())


def read_so_far(hashes: np.ndarray) -> np.ndarray:
    """Returns the hashes of the images that have been trained on, without the marks."""
    return hashes[(hashes != NOT_READ) & (hashes < COPY)]
