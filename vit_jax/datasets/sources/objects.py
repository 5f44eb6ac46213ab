"""Data from Python: arrays, or any object with `__len__` and `__getitem__`.

An item is `(image, label)`, or a dict with `image`, `label` and perhaps a `group`. An image is
anything that `predict` takes, or a file's bytes.
"""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from vit_jax import own_code
from vit_jax.cache import digest, file_stamp
from vit_jax.data.decoding import DecodeOptions, decoded
from vit_jax.data.examples import MAX_SCANNED, SPLIT_NAMES, UNSPLIT, Source
from vit_jax.data.sources import identified
from vit_jax.datasets.sources.indexed import Shard, source_of_shards
from vit_jax.datasets.sources.labels import as_text, label_texts, numbered, parts_of, split_tags
from vit_jax.datasets.sources.names import SUBJECTS, plain, split_named
from vit_jax.datasets.sources.options import FOLDER, NONE, TableOptions
from vit_jax.messages import InputError, progress_bar

SAMPLED = 256  # A large dataset is known by so many of its items, and by all of its labels.


def open_objects(
    data: Any, name: str, kind: str, options: TableOptions, open_path: Callable[..., Source]
) -> Source:
    """Opens one source, or a dict with one for each split. `open_path` opens any paths."""
    if isinstance(data, str | os.PathLike):
        return open_path(data, "", kind, options)
    if not isinstance(data, Mapping) or not data.keys() & SPLIT_NAMES.keys():
        shard = _shard_of(data, name + UNSPLIT, UNSPLIT, kind, options)
        return source_of_shards([shard], kind, options.label_column)
    if unknown := [str(split) for split in data if split not in SPLIT_NAMES]:
        raise InputError(f"The splits are train, val and test, and not {', '.join(unknown)}.")
    given = {SPLIT_NAMES[split]: each for split, each in data.items()}
    if len(given) < len(data):
        raise InputError(f"Two of {', '.join(data)} are the same split. Give only one of them.")
    paths = {split: x for split, x in given.items() if isinstance(x, str | os.PathLike)}
    shards = [
        _shard_of(each, name + split, split, kind, options)
        for split, each in given.items()
        if split not in paths
    ]
    source = source_of_shards(shards, kind, options.label_column) if shards else {}
    for split, path in paths.items():
        found = open_path(path, "", kind, options)
        if len(found) > 1 and split not in found:
            raise InputError(f"{path} has no split {split}, only {', '.join(found)}.")
        source[split] = identified(found.get(split) or next(iter(found.values())))
    names = list(dict.fromkeys(each for x in source.values() for each in x.class_names))
    return {
        split: source[split].relabelled(names)
        for split in dict.fromkeys([*given, *source])
        if split in source
    }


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


def _as_dataset(data: Any, name: str) -> Any:
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[1], tuple | Mapping):
        data = {"images": data[0], "labels": data[1]}
    data = _Arrays(data, name) if isinstance(data, Mapping) else data
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data)):
        raise InputError(
            f"{name} must be (images, labels), or an object with __len__ and __getitem__ and at "
            f"least one item. It is a {type(data).__name__}."
        )
    return data


def _shard_of(data: Any, name: str, split: str, kind: str, options: TableOptions) -> Shard:
    if kind == "masks":
        raise InputError("Masks are read from files. Give the path of their folder or table.")
    data = _as_dataset(data, name)
    image = options.path_column or "image"
    label = options.label_column or "label"
    lock = threading.Lock()

    def item(row: int) -> Mapping[str, Any]:
        with lock, own_code.blamed():  # The object may not be safe for threads. Decoding is.
            found = data[row]
        if isinstance(found, tuple | list):
            return dict(zip((image, label), found, strict=False))
        return found if isinstance(found, Mapping) else {image: found}

    def read(row: int, reading: DecodeOptions) -> Any:
        found = item(row)[image]
        if isinstance(found, dict):  # Hugging Face's image, before it is decoded.
            found = found["bytes"] or found["path"]
        return decoded(found, reading)

    first = item(0)
    _require_fields(first, name, kind, options)
    if _content(first[image]) != _content(item(0)[image]):
        raise InputError(
            f"{name} gives another image each time that an item is read. Leave augmentation to the "
            "config's augment keys."
        )
    if options.group == "auto":
        subjects = [field for field in first if plain(field) in (*SUBJECTS, "group")]
    else:
        subjects = [options.group] if options.group in first else []
    split_field = options.split_column or ("split" if split == UNSPLIT else NONE)
    fields = [
        field for field in (label, split_field, *subjects) if field in first and field != NONE
    ]
    identity, values = _index(data, item, image, label, fields, name)

    splits = [split] * len(data)
    if split_field in values:
        splits = _splits(values[split_field], name)
    labels = values.get(label, [None] * len(data))
    names = numbered(_class_names(data, label))
    are_text = any(isinstance(value, str) for value in labels)
    if options.tag_separator:
        labels = [split_tags(x, options.tag_separator) if isinstance(x, str) else x for x in labels]
    parts = [() if value == "" else parts_of(value, name) for value in labels]
    class_names = [{} if are_text else names] * len(data)
    texts = label_texts(parts, splits, class_names, kind, options.minus_one, name)
    columns = {f"subject:{key}": np.array(list(map(as_text, values[key]))) for key in subjects}
    return Shard(name, split, identity, read, texts, splits, list(names.values()), columns)


def _require_fields(item: Mapping[str, Any], name: str, kind: str, options: TableOptions) -> None:
    """Checks that an item has the fields that the task needs, and those that the keys name."""
    needed = {
        "path_column": options.path_column or "image",
        "label_column": options.label_column or ("" if kind == "optional" else "label"),
        "split_column": options.split_column,
        "group": "" if options.group in ("auto", FOLDER) else options.group,
    }
    for key, field in needed.items():
        if field not in ("", NONE) and field not in item:
            raise InputError(
                f"The items of {name} have no {field!r}, only {', '.join(item)}. "
                f"Add it, or set data.{key}."
            )


def _index(
    data: Any,
    item: Callable[[int], Mapping[str, Any]],
    image: str,
    label: str,
    fields: list[str],
    name: str,
) -> tuple[str, dict[str, list[Any]]]:
    """Returns a hash of the images, and every item's value for each of the fields."""
    whole = {field: _column(data, field, field == label) for field in fields}
    is_sampled = len(data) > MAX_SCANNED and all(x is not None for x in whole.values())
    rows = list(range(len(data)))
    if is_sampled:
        rows = np.linspace(0, len(data) - 1, SAMPLED, dtype=int).tolist()
    contents = []
    values: dict[str, list[Any]] = {field: [] for field in fields}
    for found in map(item, progress_bar(rows, desc=f"Indexing {name}", leave=False, delay=1)):
        contents.append(_content(found[image]))
        for field, column in values.items():
            value = found[field]
            column.append(value.tolist() if hasattr(value, "tolist") else value)
    if is_sampled:
        sampled = values
        values = {field: _as_list(column) for field, column in whole.items()}
        if any([values[field][row] for row in rows] != x for field, x in sampled.items()):
            raise InputError(
                f"The labels of {name} differ from those of its items. Make them agree."
            )
    return digest(contents)[:16], values


def _splits(values: list[Any], name: str) -> list[str]:
    named = {value: split_named(as_text(value)) or "" for value in set(values)}
    for value, split in named.items():
        if not split:
            raise InputError(
                f"{name} has the split {value!r}, which must be train, val or test. If that field "
                "is something else, set data.split_column=none."
            )
    return [named[value] for value in values]


def _class_names(data: Any, label: str) -> Any:
    """Returns the class names of a dataset of ours, of torchvision's or of Hugging Face's."""
    feature = getattr(data, "features", {}).get(label) if hasattr(data, "column_names") else None
    feature = getattr(feature, "feature", feature)  # A list's class names are in its items.
    offered = (
        getattr(data, "class_names", None),
        getattr(data, "classes", None),
        getattr(feature, "names", None),
    )
    return list(next((names for names in offered if names is not None), ()))


def _column(data: Any, key: str, is_label: bool) -> Any:
    """Returns all of a column without reading an image, as torchvision and Hugging Face allow."""
    if isinstance(data, _Arrays):
        return data.columns[key]
    if key in getattr(data, "column_names", ()):
        return data[key]
    return getattr(data, "labels", getattr(data, "targets", None)) if is_label else None


def _as_list(column: Any) -> list[Any]:
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _content(image: Any) -> str:
    if isinstance(image, str | os.PathLike):
        return digest(file_stamp(os.path.expanduser(image)))
    if isinstance(image, Image.Image):
        try:
            return digest(
                np.asarray(image), image.mode, image.getpalette(), image.getexif().get(274)
            )
        except OSError:  # A damaged image is reported when it is decoded.
            return ""
    return digest(np.asarray(image) if hasattr(image, "shape") else image)
