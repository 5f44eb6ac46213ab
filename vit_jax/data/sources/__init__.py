"""From a SOURCE to its examples. Each kind of source has a file here, imported when it is needed.

To add a kind, write a function that returns `Examples` for each split, and list it in `NAMED` or in
`FILES`.
"""

import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from vit_jax import own_code
from vit_jax.data.examples import Source
from vit_jax.data.sources.identity import identified
from vit_jax.data.sources.options import FOLDER, NONE, TableOptions
from vit_jax.files import local_path
from vit_jax.messages import InputError

Options = TypeVar("Options", bound=TableOptions)


def _lazy(module: str, function: str) -> Callable[..., Any]:
    """Returns a function of this package whose module is imported when it is first called."""
    return lambda *args: getattr(importlib.import_module(f"{__name__}.{module}"), function)(*args)


# Sources that have a name and not a path: `KIND`, or `KIND:ARGUMENT` where the key ends in a colon.
# Each function gets the argument, and the config's `data.archive`.
NAMED: dict[str, Callable[[str, str], Source]] = {
    "digits": _lazy("digits", "open_digits"),
    "tfds:": _lazy("tfds", "open_tfds"),
}
# Files by their extension, and folders by what `layout.py` finds in them.
# Each function gets the path, `Task.labels` and the `TableOptions`.
FILES: dict[str, Callable[[Path, str, TableOptions], Source]] = {
    "class folders": _lazy("mask_files", "open_folder_without_masks"),
    "mask folders": _lazy("segmented", "open_segmented"),
    "folder with tables": _lazy("folder_tables", "open_folder_with_tables"),
    ".csv": _lazy("table", "open_table"),
    ".tsv": _lazy("table", "open_table"),
    ".txt": _lazy("table", "open_table"),
    ".jsonl": _lazy("table", "open_table"),
    ".parquet": _lazy("parquet", "open_parquet"),
    ".tar": _lazy("webdataset", "open_webdataset"),
    ".npz": _lazy("npz", "open_npz"),
}
_open_objects = _lazy("objects", "open_objects")
_layout_of = _lazy("layout", "layout_of")
_unknown_source = _lazy("layout", "unknown_source")

SHARDS = (".parquet", ".tar", ".npz")  # Files that hold the images themselves.
SPLIT_TABLE = "_classes.csv"  # Roboflow's name. The others are Hugging Face's.
FOLDER_TABLES = (SPLIT_TABLE, "metadata.csv", "metadata.jsonl", "metadata.parquet")
TOY_CORPUS = "toy"  # The one named source of sentences. See `parallel_text.py`.
FROM_PYTHON = "python:"  # What a run records in place of the objects that it was given.


def open_source(
    source: Any, archive: str = "", labels: str = "required", table: TableOptions | None = None
) -> Source:
    """Finds a source's examples. `labels` is `Task.labels`. A missing label is the class ""."""
    table = table or TableOptions()
    if not isinstance(source, str | os.PathLike):
        return _open_objects(source, FROM_PYTHON, labels, table, open_source)
    source = os.fspath(source)
    if source == FROM_PYTHON:
        raise InputError(
            "This run was given its data from Python. Give it again, as data= or source=."
        )
    if own_code.is_reference(source):
        name = f"{source.rpartition(':')[2]}:"
        return _open_objects(_found_in_code(source), name, labels, table, open_source)

    kind = _kind_of(source, labels)
    if kind not in NAMED | FILES:
        raise _unknown_source(source, labels)
    for key, value in _unusable_keys(kind, table).items():
        raise InputError(
            f"data.{key}={value} is for a source with columns, and {source} has none. Leave the "
            "key out, or give a table as the source."
        )
    if archive and (kind in FILES or kind == "digits"):
        raise InputError(f"data.archive is for a tfds: source, and not for {source}. Leave it out.")
    if kind in FILES:
        return FILES[kind](local_path(source, "A data source"), labels, table)
    found = NAMED[kind](source.removeprefix(kind), archive)
    return {split: identified(examples) for split, examples in found.items()}


def _found_in_code(reference: str) -> Any:
    """Returns the data that `FILE.py:name` is, or that it returns if it is a function."""
    found = own_code.find(reference, any_value=True)
    is_dataset = hasattr(found, "__getitem__") and not isinstance(found, type)
    with own_code.blamed():
        return found() if callable(found) and not is_dataset else found


def _kind_of(source: str, labels: str = "required") -> str:
    """Returns a source's key in `NAMED` or `FILES`, or "" if it has none."""
    if _prefix(source) in NAMED and labels != "masks":
        return _prefix(source)
    return _layout_of(local_path(source, "A data source"), labels) if source else ""


def _prefix(source: str) -> str:
    return "".join(source.partition(":")[:2])


def _unusable_keys(kind: str, options: TableOptions) -> dict[str, str]:
    """Returns the keys that are set, and that this kind of source would have to ignore."""
    if kind not in (*NAMED, "class folders", "mask folders"):
        return {}
    settings = {key: getattr(options, key) for key in vars(TableOptions())}
    usable = {*vars(TableOptions()).items(), *((key, NONE) for key in settings)}
    if kind in FILES:
        usable |= {("group", FOLDER), ("label_column", FOLDER)}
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


def is_files(source: Any) -> bool:
    """Says whether a source is a path. `FILE.py:name` starts with one."""
    is_name = isinstance(source, str) and source not in ("", TOY_CORPUS, FROM_PYTHON)
    return is_name and _prefix(source) not in NAMED


def is_loose(source: str) -> bool:
    """Says whether a source is a folder or a table, whose images are each a file."""
    return is_files(source) and not own_code.is_reference(source) and _kind_of(source) not in SHARDS


def is_at_hand(source: str) -> bool:
    """Says whether a source can be opened with no download, and without running code."""
    if source in ("", FROM_PYTHON) or own_code.is_reference(source):
        return False
    if source.startswith("tfds:"):
        return _lazy("tfds", "is_prepared")(source.removeprefix("tfds:"))
    return True


def name_of_source(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else FROM_PYTHON


def absolute_source(source: str, key: str = "data.source") -> str:
    """Returns the same source, named so that it is found from any working directory."""
    return str(local_path(source, key)) if is_files(source) else source
