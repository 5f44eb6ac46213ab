"""Examples that a source has found, but whose images have not been read yet."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from vit_jax.cache import file_stamp
from vit_jax.data.decoding import AS_DECLARED, DecodeOptions, read_image
from vit_jax.messages import InputError, UnreadableImage, listed

T = TypeVar("T")

THREADED_PIXELS = 100 * 100
MAX_SCANNED = 100_000  # A larger split is not read before the first step.
NO_LABEL = -1
LABEL_SEPARATOR = "\0"  # Between the parts of a mask's label, such as the paths of several files.
UNSPLIT = "all"  # The name of the only split of a source that has none.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclasses.dataclass(frozen=True)
class Examples:
    """One split of a source, with a length. `examples[row]` returns a dict."""

    ids: Sequence[str]  # A path, or a dataset and a row in it. No two sources share one.
    labels: np.ndarray  # Indices into `class_names`, or NO_LABEL.
    class_names: Sequence[str] = ()  # Each different label as text. A source's splits share them.
    decode: Callable[[str, DecodeOptions], Any] = read_image  # A Pillow image, or `Bands`.
    # A stamp tells an example from every other, and changes whenever its image may have.
    stamp: Callable[[str], object] = file_stamp
    reading: DecodeOptions = AS_DECLARED
    # Anything else that is known of each example, such as its subject or its "group".
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # A hash of each source that has an index, and is not loose files. It does not depend on a path.
    identities: frozenset[str] = frozenset()
    curated: bool = False  # Whether this is a packaged dataset, whose makers chose its examples.
    dense: bool = False  # Whether each label says where a mask is.
    label_column: str = ""  # The header of the column that held the labels, if one did.

    @classmethod
    def of_files(cls, paths: Sequence[str]) -> Self:
        """Makes examples that have no labels."""
        return cls(paths, np.full(len(paths), NO_LABEL, np.int32))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, row: int) -> dict[str, Any]:
        example = {"id": self.ids[row], "image": self.read(self.ids[row]), "label": self.label(row)}
        return example | {name: column[row] for name, column in self.columns.items()}

    @property
    def are_files(self) -> bool:
        return self.decode is read_image

    def label(self, row: int) -> str:
        """Returns the label as text, which is empty if there is none."""
        return "" if self.labels[row] == NO_LABEL else self.class_names[self.labels[row]]

    def read(self, id: str) -> Any:
        return self.decode(id, self.reading)

    def read_each(self, use: Callable[[Any], T]) -> Iterator[T | UnreadableImage]:
        """Yields what `use` makes of each image, or why the image cannot be read.

        Decoding a small image is nearly all Python, so threads are used only for larger ones.
        """
        small = True

        def one(row: int) -> T | UnreadableImage:
            nonlocal small
            try:
                image = self[row]["image"]
            except UnreadableImage as error:
                return error
            small = image.width * image.height < THREADED_PIXELS
            return use(image)

        rows = iter(range(len(self)))
        for row in rows:
            yield one(row)
            if not small:
                from vit_jax.data.threads import on_all_cores

                yield from on_all_cores(one, rows)

    def read_with(self, **changes: Any) -> Self:
        return dataclasses.replace(self, reading=dataclasses.replace(self.reading, **changes))

    def to_compare(self, side: int) -> Self:
        """Reads the images small, and takes an RGB TIFF's first page even if training would not."""
        first_page = self.reading.first_page or not self.reading.channels
        return self.read_with(side=side, first_page=first_page)

    def take(self, rows: np.ndarray) -> Self:
        ids = [self.ids[row] for row in np.asarray(rows).tolist()]
        columns = {name: column[rows] for name, column in self.columns.items()}
        return dataclasses.replace(self, ids=ids, labels=self.labels[rows], columns=columns)

    def spread(self, count: int, stretches: int = 16) -> Self:
        """Takes examples from all over the split, in a few stretches, which are quick to read."""
        starts = np.linspace(0, len(self), stretches, endpoint=False, dtype=int)
        rows = np.unique(starts[:, None] + np.arange(math.ceil(count / stretches)))
        return self.take(rows[rows < len(self)])

    def with_columns(self, columns: dict[str, np.ndarray]) -> Self:
        return dataclasses.replace(self, columns=self.columns | columns)

    def labelled(self) -> Self:
        return self.take(np.flatnonzero(self.labels != NO_LABEL))

    def without_labels(self) -> Self:
        return dataclasses.replace(self, labels=np.full(len(self), NO_LABEL, np.int32))

    def relabelled(self, wanted: Sequence[str], what: str = "The data") -> Self:
        """Numbers the labels by a model's class names, whichever classes these examples have."""
        if list(self.class_names) == list(wanted):
            return self
        index = {name: number for number, name in enumerate(wanted)}
        present = [self.class_names[n] for n in np.unique(self.labels) if n != NO_LABEL]
        if unknown := [name for name in present if name and name not in index]:
            raise InputError(
                f"{what} has classes that the model is not trained on:{listed(unknown, 10)}\n"
                f"Rename or remove them. The model's classes are:{listed(wanted, 10)}"
            )
        table = np.array([*(index.get(x, NO_LABEL) for x in self.class_names), NO_LABEL], np.int32)
        return dataclasses.replace(self, labels=table[self.labels], class_names=wanted)


Source = dict[str, Examples]  # By split: "train", "val" and "test", or UNSPLIT.


def class_names_of(source: Source) -> list[str]:
    return list(next(iter(source.values())).class_names)
