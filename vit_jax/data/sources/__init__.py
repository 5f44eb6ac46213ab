"""From a SOURCE to its examples. Each kind of source has a file here.

To add a kind, write a function that gives `Examples` for each split, and list it in `NAMED` or in
`SHARDED`.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from vit_jax import own_code
from vit_jax.cache import digest
from vit_jax.data.examples import UNSPLIT, Examples, Source, source_of_files
from vit_jax.data.sources.digits import open_digits
from vit_jax.data.sources.folder import PassedOver, find_images, open_folder
from vit_jax.data.sources.indexed import shards_below, source_of_shards
from vit_jax.data.sources.names import SPLIT_NAMES, split_and_rest, splits_among
from vit_jax.data.sources.npz import open_npz
from vit_jax.data.sources.objects import shard_of
from vit_jax.data.sources.parquet import open_parquet
from vit_jax.data.sources.segmented import open_segmented
from vit_jax.data.sources.table import TableOptions, open_table
from vit_jax.data.sources.tfds import is_prepared, open_tfds
from vit_jax.data.sources.webdataset import open_webdataset
from vit_jax.files import local_path
from vit_jax.messages import InputError

# Sources that have a name and not a path: `KIND`, or `KIND:ARGUMENT` where the key ends in a colon.
# Each function gets the argument, and the config's `data.archive`.
NAMED: dict[str, Callable[[str, str], Source]] = {
    "digits": lambda argument, archive: open_digits(),
    "tfds:": open_tfds,
}
# Files that hold many examples, by their extension. Each function gets a file or a folder of them.
SHARDED: dict[str, Callable[[Path, str, TableOptions], Source]] = {
    ".parquet": open_parquet,
    ".tar": open_webdataset,
    ".npz": open_npz,
}
Options = TypeVar("Options", bound=TableOptions)
SPLIT_TABLE = "_classes.csv"
FOLDER_TABLES = (SPLIT_TABLE, "metadata.csv", "metadata.jsonl", "metadata.parquet")
TOY_CORPUS = "toy"  # The one named source of sentences. See `parallel_text.py`.
FROM_PYTHON = "python:"  # What a run records in place of the objects that it was given.
FEW_IMAGES = 10  # A folder of shards may have so many beside them, such as its README's figures.


def is_files(source: Any) -> bool:
    """Says whether a source is a path. `FILE.py:name` starts with one."""
    is_name = isinstance(source, str) and source not in ("", TOY_CORPUS, FROM_PYTHON)
    return is_name and _kind_of(source) not in NAMED


def is_loose(source: str) -> bool:
    """Says whether a source is a folder or a table, whose images are each a file."""
    return is_files(source) and not own_code.is_reference(source) and not _sharded(Path(source))


def is_at_hand(source: str) -> bool:
    """Says whether a source can be opened with no download, and without running code."""
    if source in ("", FROM_PYTHON) or own_code.is_reference(source):
        return False
    return not source.startswith("tfds:") or is_prepared(source[5:])


def _kind_of(source: str) -> str:
    return "".join(source.partition(":")[:2])


def name_of_source(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else FROM_PYTHON


def absolute_source(source: str, key: str = "data.source") -> str:
    """The same source, named so that it is found from any working directory."""
    return str(local_path(source, key)) if is_files(source) else source


def open_source(
    source: Any, archive: str = "", labels: str = "required", table: TableOptions | None = None
) -> Source:
    """Finds a source's examples. `labels` is `Task.labels`. A missing label is the class ""."""
    table = table or TableOptions()
    if not isinstance(source, str | os.PathLike):
        return _from_python(source, FROM_PYTHON, labels, table)
    if (source := os.fspath(source)) == FROM_PYTHON:
        raise InputError(
            "This run was given its data from Python. Give it again, as data= or source=."
        )
    if own_code.is_reference(source):
        found = own_code.find(source, any_value=True)
        with own_code.blamed():
            found = found() if callable(found) and not _is_dataset(found) else found
        return _from_python(found, f"{source.rpartition(':')[2]}:", labels, table)
    if labels == "masks":
        return _with_masks(source, table)
    if (kind := _kind_of(source)) in NAMED:
        found = NAMED[kind](source.removeprefix(kind), archive)
        return {split: _identified(examples) for split, examples in found.items()}
    path = local_path(source, "A data source")
    if source and (suffix := _sharded(path)):
        return SHARDED[suffix](path, labels, table)
    if source and path.is_dir():
        return _table_in_each_split(path, labels, table) or open_folder(
            path, loose=labels == "optional"
        )
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return open_table(path, labels, table)
    if path.is_file() and path.suffix.lower() in (".xlsx", ".xls", ".xlsm", ".ods", ".numbers"):
        raise InputError(f"{source} is a workbook. Save it as CSV (UTF-8), and name that file.")
    cause = (
        f"{source} is not a kind of data that is read"
        if path.is_file()
        else f"There is no data at {source!r}"
    )
    raise InputError(
        f"{cause}. A data source (--config.data.source, or --data) is an unpacked image folder, "
        "a CSV of file names and labels, .parquet, .tar or .npz files or their folder, "
        "FILE.py:name, tfds:NAME (such as tfds:cifar10) or digits."
    )


def _identified(examples: Examples) -> Examples:
    """A source that gives no identity is known by its examples, so that a change shows."""
    if examples.identities:
        return examples
    stamps = [(id, examples.stamp(id)) for id in examples.ids]
    identity = digest(stamps, examples.labels, examples.class_names)
    return dataclasses.replace(examples, identities=frozenset([identity]))


def _with_masks(source: str, table: TableOptions) -> Source:
    path = local_path(source, "A data source")
    if source and path.is_dir():
        return open_segmented(path)
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return open_table(path, "masks", table)
    raise InputError(
        f"There are no images with masks at {source!r}. Give --config.data.source (or --data) a "
        "folder with train/images/ and train/masks/, or a table with the columns path and mask."
    )


def _sharded(path: Path) -> str | None:
    """Gives the extension of a source's shards, if it has shards."""
    if not path.is_dir():
        return path.suffix.lower() if path.is_file() and path.suffix.lower() in SHARDED else None
    images = list(itertools.islice(find_images(path, passed_over=PassedOver()), FEW_IMAGES))
    for suffix in SHARDED if len(images) < FEW_IMAGES else ():
        names = [shard.relative_to(path).as_posix() for shard in shards_below(path, suffix)]
        if names and (not images or any(split_and_rest(name)[0] for name in names)):
            return suffix
    return None


def _is_dataset(thing: Any) -> bool:
    return hasattr(thing, "__getitem__") and not isinstance(thing, type)


def _from_python(data: Any, name: str, kind: str, table: TableOptions) -> Source:
    """Takes one source, or a dict with one for each split."""
    if isinstance(data, str | os.PathLike):
        return open_source(data, "", kind, table)
    if not isinstance(data, Mapping) or not data.keys() & SPLIT_NAMES.keys():
        return source_of_shards([shard_of(data, name + UNSPLIT, UNSPLIT, kind, table)], kind)
    if unknown := [str(split) for split in data if split not in SPLIT_NAMES]:
        raise InputError(f"The splits are train, val and test, and not {', '.join(unknown)}.")
    given = {SPLIT_NAMES[split]: each for split, each in data.items()}
    named = {split: x for split, x in given.items() if isinstance(x, str | os.PathLike)}
    shards = [
        shard_of(x, name + split, split, kind, table)
        for split, x in given.items()
        if split not in named
    ]
    source = source_of_shards(shards, kind) if shards else {}
    for split, path in named.items():
        found = open_source(path, "", kind, table)
        if len(found) > 1 and split not in found:
            raise InputError(f"{path} has no split {split}, only {', '.join(found)}.")
        source[split] = _identified(found.get(split) or next(iter(found.values())))
    names = list(dict.fromkeys(each for x in source.values() for each in x.class_names))
    return {split: source[split].relabelled(names) for split in given if split in source}


def _table_in_each_split(root: Path, labels: str, table: TableOptions) -> Source:
    """Reads Roboflow's layout, `SPLIT/_classes.csv`. It gives nothing for any other folder."""
    files = {file.parent.name: file for file in sorted(root.glob(f"*/{SPLIT_TABLE}"))}
    pairs: dict[str, list[tuple[str, str]]] = {}
    for folder, split in splits_among(list(files)).items():
        for name, found in open_table(files[folder], labels, table, split).items():
            texts = map(found.label, range(len(found)))
            pairs.setdefault(name, []).extend(zip(found.ids, texts, strict=True))
    return source_of_files(pairs)


def usable_options(source: Any, options: Options) -> Options:
    """Resets the keys that a source cannot use, as a stored run's may be on other data."""
    has_columns = not isinstance(source, str | os.PathLike) or is_files(os.fspath(source))
    return options if has_columns else dataclasses.replace(options, **vars(TableOptions()))
