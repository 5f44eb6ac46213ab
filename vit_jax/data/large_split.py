"""A training split that is too large to read before the first step.

Its images are checked as they stream by. In place of one that cannot be read, or that is a copy of
a held-out image, the batch gets the next example. That keeps it a function of the seed and the
step. Unlike a mask on the loss, it also keeps the image out of Mixup and of BatchNorm's statistics.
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

# What `hashes` has in place of a quick hash. Of two entries for one image, the larger one counts.
NOT_READ, COPY, FAILED = 0, 2**64 - 2, 2**64 - 1
MAX_IN_A_ROW = 10_000


@dataclasses.dataclass(frozen=True)
class LargeSplit(ImageSplit):
    """Its `hashes` are filled in as its images are read."""

    held_out: frozenset[int] = frozenset()  # Quick hashes.
    problems: dict[int, str] = dataclasses.field(default_factory=dict)  # By row.

    @classmethod
    def of(
        cls, examples: Examples, preprocessing: Preprocessing, held_out: list[ImageSplit]
    ) -> Self:
        examples = examples.read_with(**preprocessing.reading)
        known = frozenset(
            x
            for each in held_out
            if each.details is not None
            for x in each.details["quick_hash"].tolist()
        )
        return cls(
            examples, preprocessing, np.zeros(len(examples), np.uint64), None, 0.0, None, known
        )

    def open(self, row: int, reading: DecodeOptions) -> tuple[int, AnyImage]:
        for step in range(min(MAX_IN_A_ROW, len(self))):
            other = (int(row) + step) % len(self)
            try:
                image = self.examples.decode(self.examples.ids[other], reading)
            except UnreadableImage as error:
                self.hashes[other], self.problems[other] = FAILED, str(error)
                continue
            if (found := int(self.hashes[other])) in (NOT_READ, FAILED):
                found = COPY if (found := quick_hash(image)) in self.held_out else found
                self.hashes[other] = max(found, int(self.hashes[other]))
            if found != COPY:
                return other, image
        raise InputError(
            f"From {self.examples.ids[row]} on, no image can be trained on: they are all held out "
            f"too, or cannot be read.{self.report()}"
        )

    def take(self, rows: np.ndarray) -> ImageSplit:
        """Reads these rows, and gives them or their stand-ins as an ordinary split."""
        reading = self.examples.reading
        rows = np.array(in_parallel(lambda row: self.open(row, reading)[0], list(rows)), int)
        return super().take(rows)

    def even_sample(self, max_pixels: int = 2**20) -> np.ndarray:
        count = max(16, max_pixels // int(np.prod(self.preprocessing.size)))
        starts = np.linspace(
            0, len(self), 16, endpoint=False, dtype=int
        )  # These lie in few blocks.
        return self.pixels(np.unique((starts[:, None] + np.arange(count // 16)) % len(self)))

    def fingerprint(self) -> str:
        """Covers the source's index and which rows are used, since the pixels are not known."""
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
        counts = {"copies_left_out": COPY, "unreadable_left_out": FAILED}
        return {name: n for name, mark in counts.items() if (n := int((self.hashes == mark).sum()))}

    def report(self) -> str:
        return listed(
            f"{self.examples.ids[row]}: {why}" for row, why in self.problems.copy().items()
        )


def read_so_far(hashes: np.ndarray) -> np.ndarray:
    return hashes[(hashes != NOT_READ) & (hashes < COPY)]
