"""From a SOURCE to its examples. Each kind of source has a file here, imported when it is needed.

To add a kind, write a function that returns `Examples` for each split, and list it in the registry.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from vit_jax import own_code, registry
from vit_jax.data.examples import Source
from vit_jax.data.sources import (
    FROM_PYTHON,
    is_files,
    is_packaged,
    kind_of,
    name_of_source,
    open_packaged,
)
from vit_jax.datasets.sources.layout import SHARDS, layout_of, unknown_source
from vit_jax.datasets.sources.objects import open_objects
from vit_jax.datasets.sources.options import FOLDER, NONE, TableOptions
from vit_jax.files import local_path
from vit_jax.messages import InputError

Options = TypeVar("Options", bound=TableOptions)


def open_source(
    source: Any, archive: str = "", labels: str = "required", table: TableOptions | None = None
) -> Source:
    """Finds a source's examples. `labels` is `Task.labels`. A missing label is the class ""."""
    table = table or TableOptions()
    if labels != "masks" and (table.images or table.masks):
        raise InputError("--images and --masks are for a segmenter. Leave them out.")
    if not isinstance(source, str | os.PathLike):
        return open_objects(source, FROM_PYTHON, labels, table, open_source)
    source = os.fspath(source)
    if source == FROM_PYTHON:
        raise InputError(
            "This run was given its data from Python. Give it again, as data= or source=."
        )
    if own_code.is_reference(source):
        name = f"{source.rpartition(':')[2]}:"
        return open_objects(_found_in_code(source), name, labels, table, open_source)

    kind = _kind_of(source, labels)
    if kind not in registry.PACKAGED_SOURCES | registry.FILE_SOURCES:
        raise unknown_source(source, labels)
    for key, value in _unusable_keys(kind, table).items():
        raise InputError(
            f"data.{key}={value} is for a source with columns, and {source} has none. Leave the "
            "key out, or give a table as the source."
        )
    if kind in registry.PACKAGED_SOURCES:
        return open_packaged(source, archive)
    if archive:
        raise InputError(f"data.archive is for a tfds: source, and not for {source}. Leave it out.")
    open_files = registry.find(registry.FILE_SOURCES[kind])
    return open_files(local_path(source, "A data source"), labels, table)


def _found_in_code(reference: str) -> Any:
    """Returns the data that `FILE.py:name` is, or that it returns if it is a function."""
    found = own_code.find(reference, any_value=True)
    is_dataset = hasattr(found, "__getitem__") and not isinstance(found, type)
    with own_code.blamed():
        return found() if callable(found) and not is_dataset else found


def _kind_of(source: str, labels: str = "required") -> str:
    """Returns a source's key in the registry, or "" if it has none."""
    if is_packaged(source) and labels != "masks":
        return kind_of(source)
    return layout_of(local_path(source, "A data source"), labels) if source else ""


def _unusable_keys(kind: str, options: TableOptions) -> dict[str, str]:
    """Returns the keys that are set, and that this kind of source would have to ignore."""
    if kind not in (*registry.PACKAGED_SOURCES, "class folders", "mask folders"):
        return {}
    settings = {key: getattr(options, key) for key in vars(TableOptions())}
    usable = {*vars(TableOptions()).items(), *((key, NONE) for key in settings)}
    if kind in registry.FILE_SOURCES:
        usable |= {("group", FOLDER), ("label_column", FOLDER)}
        usable |= {("images", options.images), ("masks", options.masks)}
    return {key: value for key, value in settings.items() if (key, value) not in usable}


def usable_options(source: Any, options: Options) -> Options:
    """Resets the keys that a source cannot use. A stored run's keys may be for other data."""
    if isinstance(source, Mapping):
        source = next(iter(source.values()), None)
    name = name_of_source(source)
    if name == FROM_PYTHON or own_code.is_reference(name):
        return options
    kind = _kind_of(name)
    defaults: dict[str, Any] = {
        key: getattr(TableOptions, key) for key in _unusable_keys(kind, options)
    }
    if hasattr(options, "archive") and kind != "tfds:":
        defaults["archive"] = ""
    return dataclasses.replace(options, **defaults)


def is_loose(source: str) -> bool:
    """Says whether a source is a folder or a table, whose images are each a file."""
    return is_files(source) and not own_code.is_reference(source) and _kind_of(source) not in SHARDS


def is_at_hand(source: str) -> bool:
    """Says whether a source can be opened with no download, and without running code."""
    if source in ("", FROM_PYTHON) or own_code.is_reference(source):
        return False
    if source.startswith("tfds:"):
        from vit_jax.data.sources.tfds import is_prepared

        return is_prepared(source.removeprefix("tfds:"))
    return True
