"""Labelled pictures that have been found, but not yet read."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

import numpy as np
from PIL import Image

from vit_jax.cache import file_stamp
from vit_jax.data.batches import on_all_cores
from vit_jax.data.images.pictures import AS_DECLARED, Reading, UnreadablePicture, read_picture

T = TypeVar("T")

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
DEFAULT_VAL_FRACTION = 0.1  # Held out of a source that has nothing else to be scored on.
THREADED_PIXELS = 100 * 100
NO_LABEL = -1
UNSPLIT = "all"  # The name of the only split of a source that has none.


@dataclasses.dataclass(frozen=True)
class Examples:
    names: Sequence[str]  # A path, or a dataset and a row in it. No two sources share one.
    labels: np.ndarray  # Indices into the class names, or NO_LABEL.
    decode: Callable[[str, Reading], Image.Image] = read_picture
    stamp: Callable[[str], object] = file_stamp  # Changes whenever what `decode` gives may have.
    reading: Reading = AS_DECLARED

    def read(self, name: str) -> Image.Image:
        return self.decode(name, self.reading)

    def read_each(self, use: Callable[[Image.Image], T]) -> Iterator[T | UnreadablePicture]:
        """What `use` makes of each picture, or why it cannot be read.

        Small pictures are nearly all Python, and threads would take twice as long over them.
        """
        small = True

        def one(name: str) -> T | UnreadablePicture:
            nonlocal small
            try:
                image = self.read(name)
            except UnreadablePicture as error:
                return error
            small = image.width * image.height < THREADED_PIXELS
            return use(image)

        names = iter(self.names)
        for name in names:
            yield one(name)
            if not small:
                yield from on_all_cores(one, names)

    def read_with(self, **changes: int) -> Self:
        return dataclasses.replace(self, reading=dataclasses.replace(self.reading, **changes))

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: np.ndarray) -> Self:
        names = [self.names[row] for row in rows]
        return dataclasses.replace(self, names=names, labels=self.labels[rows])

    def labelled(self) -> Self:
        return self.take(np.flatnonzero(self.labels != NO_LABEL))

    def without_labels(self) -> Self:
        return dataclasses.replace(self, labels=np.full(len(self), NO_LABEL, np.int32))


def joined(parts: list[Examples]) -> Examples:
    """Each picture is still read as its own source reads it."""
    owners = {name: part for part in parts for name in part.names}
    return Examples(
        [name for part in parts for name in part.names],
        np.concatenate([part.labels for part in parts]),
        lambda name, reading: owners[name].decode(name, reading),
        lambda name: owners[name].stamp(name),
        parts[0].reading,
    )


@dataclasses.dataclass(frozen=True)
class Source:
    class_names: list[str]
    splits: dict[str, Examples]

    @classmethod
    def of_files(cls, splits: dict[str, list[tuple[str, str]]]) -> Self:
        """From each split's (path, class name) pairs. A class has one index in all splits."""
        class_names = sorted({label for pairs in splits.values() for _, label in pairs})
        index = {name: number for number, name in enumerate(class_names)}
        examples = {
            split: Examples([p for p, _ in pairs], np.array([index[c] for _, c in pairs], np.int32))
            for split, pairs in splits.items()
            if pairs
        }
        return cls(class_names, examples)


def hold_out(labels: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to keep and to hold out. Each class gives its share, and keeps an example."""
    order, rank, size = _shuffled_ranks(labels, seed)
    spare = order[rank[order] < size[order] - 1]
    held = np.sort(spare[: max(1, round(fraction * len(labels)))])
    return np.setdiff1d(np.arange(len(labels)), held), held


def sample(labels: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """The rows of a sample that keeps the classes' proportions. A limit of 0 takes all."""
    return np.sort(_shuffled_ranks(labels, seed)[0][: limit or None])


def _shuffled_ranks(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An order whose every prefix is stratified; each row's rank in its class; its class's size."""
    shuffled = np.random.RandomState(seed).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    rank = np.empty(len(labels), int)
    rank[grouped] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[grouped]]
    place = (rank + 0.5) / sizes[labels]
    return shuffled[np.argsort(place[shuffled], kind="stable")], rank, sizes[labels]
