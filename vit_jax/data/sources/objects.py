"""Data from Python: arrays, or any object with `__len__` and `__getitem__`.

An item is `(image, label)`, or a dict with `image`, `label` and perhaps a `group`. An image is
anything that `predict` takes, or a file's bytes.
"""

import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from vit_jax import own_code
from vit_jax.cache import digest, file_stamp
from vit_jax.data.decoding import DecodeOptions, decoded
from vit_jax.data.examples import MAX_SCANNED
from vit_jax.data.sources.indexed import Shard, subject_columns, tags_of_marks
from vit_jax.data.sources.table import NONE, TableOptions
from vit_jax.messages import InputError, progress_bar

SAMPLED = 256  # A large dataset is known by so many of its items, and by all of its labels.


class _Arrays:
    """Columns side by side, as a dataset."""

    def __init__(self, columns: Mapping[str, Any], name: str) -> None:
        self.class_names = columns.get("class_names")
        names = {"images": "image", "labels": "label", "groups": "group"}
        self.columns = {names.get(n, n): x for n, x in columns.items() if n != "class_names"}
        lengths = {n: len(x) for n, x in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"The arrays of {name} differ in length: {lengths}.")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in self.columns.items()}


def shard_of(data: Any, name: str, split: str, kind: str, options: TableOptions) -> Shard:
    if kind == "masks":
        raise InputError("Masks are read from files. Give the path of their folder or table.")
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], tuple | Mapping):
        data = {"images": data[0], "labels": data[1]}
    data = _Arrays(data, name) if isinstance(data, Mapping) else data
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data)):
        raise InputError(
            f"{name} must be (images, labels), or an object with __len__ and __getitem__ and at "
            f"least one item. It is a {type(data).__name__}."
        )
    image, label, lock = (
        options.path_column or "image",
        options.label_column or "label",
        threading.Lock(),
    )

    def item(row: int) -> Mapping[str, Any]:
        with lock, own_code.blamed():  # The object may not be safe for threads. Decoding is.
            found = data[row]
        if isinstance(found, tuple | list):
            return dict(zip((image, label), found, strict=False))
        return found if isinstance(found, Mapping) else {image: found}

    first = item(0)
    for key, flag in (
        (image, "path_column"),
        *([(label, "label_column")] if kind != "optional" and label != NONE else []),
    ):
        if key not in first:
            raise InputError(
                f"The items of {name} have no {key!r}, only {', '.join(first)}. "
                f"Add it, or set data.{flag}."
            )
    if _content(first[image]) != _content(item(0)[image]):
        raise InputError(
            f"{name} gives another image each time. Leave augmenting to the config's augment keys."
        )

    subjects, count = subject_columns(first, options.group, name), len(data)
    known = {key: _column(data, key, key == label) for key in (label, *subjects) if key in first}
    is_indexed = count > MAX_SCANNED and all(x is not None for x in known.values())
    rows = np.linspace(0, count - 1, SAMPLED, dtype=int).tolist() if is_indexed else range(count)
    contents, cells = [], {key: list[Any]() for key in known}
    for found in map(item, progress_bar(rows, desc=f"Indexing {split}", leave=False, delay=1)):
        contents.append(_content(found[image]))
        for key, column in cells.items():
            column.append(found[key].tolist() if hasattr(found[key], "tolist") else found[key])
    if is_indexed and (sampled := cells):
        cells = {key: _plain(column) for key, column in known.items()}
        if any([cells[key][row] for row in rows] != x for key, x in sampled.items()):
            raise InputError(
                f"The labels of {name} differ from those of its items. Make them agree."
            )

    feature = getattr(data, "features", {}).get(label) if hasattr(data, "column_names") else None
    offered = (
        getattr(data, "class_names", None),
        getattr(data, "classes", None),
        getattr(feature, "names", None),
    )
    names = list(map(str, next((x for x in offered if x is not None), ())))
    labels = cells.get(label, [None] * count)
    if all(isinstance(x, list) and len(x) == len(labels[0]) for x in labels):
        labels = tags_of_marks(np.array(labels), names, kind, name)
    columns = {f"subject:{key}": np.array(list(map(str, cells[key]))) for key in subjects}

    def read(row: int, reading: DecodeOptions) -> Any:
        found = item(row)[image]
        return decoded(
            (found["bytes"] or found["path"]) if isinstance(found, dict) else found, reading
        )

    return Shard(name, split, digest(contents)[:16], read, labels, names, columns)


def _column(data: Any, key: str, is_label: bool) -> Any:
    """Gives all of a column without reading an image, as torchvision and Hugging Face allow."""
    if isinstance(data, _Arrays):
        return data.columns[key]
    if key in getattr(data, "column_names", ()):
        return data[key]
    return getattr(data, "labels", getattr(data, "targets", None)) if is_label else None


def _plain(column: Any) -> list[Any]:
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _content(image: Any) -> str:
    if isinstance(image, str | os.PathLike):
        return digest(file_stamp(os.path.expanduser(image)))
    if isinstance(image, Image.Image):
        try:
            return digest(
                np.asarray(image), image.mode, image.getpalette(), image.getexif().get(274)
            )
        except OSError:  # It is reported when it is decoded.
            return ""
    return digest(np.asarray(image) if hasattr(image, "shape") else image)
