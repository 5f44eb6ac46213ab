"""The lists of a run's examples for any source: loose files are named by their relative paths."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax import registry
from vit_jax.cache import digest, recall, remember
from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import LABEL_SEPARATOR, Examples, Source
from vit_jax.data.joining import joined
from vit_jax.data.sources import is_files
from vit_jax.datasets.sources import is_loose, open_source, usable_options
from vit_jax.datasets.sources.layout import FOLDER_TABLES, SPLIT_TABLE
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.datasets.splitting import DataOptions
from vit_jax.datasets.subjects import SUBJECT
from vit_jax.own_code import is_reference
from vit_jax.text_files import relative_path
from vit_jax.workdir.metadata import Metadata
from vit_jax.workdir.splits import StoredSplits, hash_of_files


def listing(
    data: DataOptions, splits: dict[str, Any], left_out: dict[str, int], scanned: bool = True
) -> StoredSplits:
    """Lists these splits. Each has `ids`, and a split of images is `Examples`."""
    root = _root(data)
    ids = {name: [_relative(id, root) for id in split.ids] for name, split in splits.items()}
    train = splits["train"]
    if not isinstance(train, Examples):
        return StoredSplits(contents_of(data, {}, scanned), ids, {}, [], {}, left_out, [], scanned)
    masks = _each_part(_relative, train.class_names, root) if train.dense else []
    return dataclasses.replace(
        StoredSplits.of(splits, left_out),
        contents=contents_of(data, ids | {"masks": masks}, scanned),
        ids=ids,
        class_names=masks or list(train.class_names),
        columns={name: _stored_columns(split) for name, split in splits.items()},
        scanned=scanned,
    )


def _stored_columns(examples: Examples) -> dict[str, list[Any]]:
    return {
        name: column.tolist()
        for name, column in examples.columns.items()
        if name in ("group", "fold") or name.startswith(SUBJECT)
    }


def restore(stored: StoredSplits, data: DataOptions, kind: str) -> Source | None:
    """Returns the listed images, or None if the source has changed. `kind` is `Task.labels`."""
    is_dense = kind == "masks"
    listed_files = stored.ids | {"masks": stored.class_names if is_dense else []}
    # The second hash leaves out the folders' tables. A run that began without them matches it, and
    # so keeps its labels.
    tables = (FOLDER_TABLES, SPLIT_TABLE)
    hashes = (contents_of(data, listed_files, stored.scanned, each) for each in tables)
    if stored.contents not in hashes:
        return None
    data = usable_options(data.source if data.given is None else data.given, data)
    parts: list[Examples] = []  # The splits of the sources that are not loose files.
    if not is_loose(data.source):
        parts += data.open(kind).values()
    if data.unlabelled and not is_loose(data.unlabelled):
        unlabelled = open_source(data.unlabelled, "", "optional", TableOptions(label_column=NONE))
        parts += unlabelled.values()
    identities = {each for part in parts for each in part.identities}
    if not identities.issuperset(stored.identities):
        return None

    root = _root(data)
    ids = {name: [_absolute(id, root) for id in each] for name, each in stored.ids.items()}
    rows = {id: row for row, id in enumerate(id for part in parts for id in part.ids)}
    files = list(dict.fromkeys(id for each in ids.values() for id in each if id not in rows))
    if files and not (is_loose(data.source) or is_loose(data.unlabelled)):
        return None  # A shard has been renamed.
    rows |= {id: row for row, id in enumerate(files, len(rows))}
    whole = joined([*parts, Examples.of_files(files)] if files else parts)
    names = stored.class_names
    if is_dense:  # Each image's label has the path of its mask.
        names = _each_part(_absolute, names, root)
    whole = dataclasses.replace(whole, class_names=names, dense=is_dense)
    splits = {}
    for name, labels in stored.labels.items():
        examples = whole.take(np.array([rows[id] for id in ids[name]], int))
        examples = dataclasses.replace(examples, labels=np.array(labels, np.int32))
        columns = {key: np.array(column) for key, column in stored.columns[name].items()}
        splits[name] = examples.with_columns(columns)
    return splits


def read(folder: Path | None, metadata: Metadata, data: DataOptions) -> StoredSplits | None:
    """Reads the splits of the run or the export in this folder, if they are known."""
    if not folder:
        return None
    if stored := StoredSplits.read(folder):
        return stored
    if cached := recall(_cache_key(metadata)):
        return StoredSplits.decoded(cached["splits"].tobytes())
    if recovered := registry.module(registry.UPGRADE).splits(folder, data):
        stored = listing(data, recovered, {})
        keep_in_cache(stored, metadata)
    return stored


def keep_in_cache(stored: StoredSplits, metadata: Metadata) -> None:
    """Keeps the lists in this machine's cache, since an export holds no names of files."""
    remember(_cache_key(metadata), {"splits": np.frombuffer(stored.encoded(), np.uint8)})


def restored_splits(
    folder: Path | None, metadata: Metadata, data: DataOptions, kind: str, wanted: str | None
) -> Source | None:
    """Returns a stored model's own splits, if they are unchanged and include `wanted`."""
    stored = read(folder, metadata, data)
    return restore(stored, data, kind) if stored and wanted in (None, *stored.ids) else None


def _cache_key(metadata: Metadata) -> str:
    return digest("splits of", sorted(metadata.inputs.items()))


def _root(data: DataOptions) -> str:
    if not is_files(data.source) or is_reference(data.source):
        return os.sep
    return os.path.dirname(data.source) if os.path.isfile(data.source) else data.source


def _each_part(convert: Callable[[str, str], str], labels: Sequence[str], root: str) -> list[str]:
    """Converts the paths in masks' labels."""
    parts = (label.split(LABEL_SEPARATOR) for label in labels)
    return [LABEL_SEPARATOR.join(convert(part, root) for part in each) for each in parts]


def _relative(id: str, root: str) -> str:
    """Makes an id portable. A file's starts with "./", unlike that of a dataset's row."""
    if not os.path.isabs(id):
        return id
    inside = id.startswith(root + os.sep)  # The usual case, in which this is far quicker.
    path = id[len(root) + 1 :] if inside else relative_path(id, root)
    is_on_another_drive = os.path.isabs(path)
    return path if is_on_another_drive else "./" + path.replace(os.sep, "/")


def _absolute(id: str, root: str) -> str:
    if not id.startswith("./"):
        return id
    is_plain = os.sep == "/" and root != "/" and ".." not in id  # The usual case, and far quicker.
    return root + id[1:] if is_plain else os.path.normpath(os.path.join(root, id))


def contents_of(
    data: DataOptions, ids: dict[str, list[str]], scanned: bool, tables: Any = FOLDER_TABLES
) -> str:
    """Hashes each loose file's name and size and, if they were scanned, the used ones' bytes."""
    root = _root(data)
    sizes: list[tuple[str, int]] = []
    used: list[str] = []
    is_text = not ids  # Only images are listed. Of parallel text, every file is hashed whole.
    named = (data.source, data.unlabelled)
    sources = [x for x in named if is_loose(x) or (is_files(x) and is_text)]
    if sources and scanned:
        parts = (x for each in ids.values() for id in each for x in id.split(LABEL_SEPARATOR))
        used = [_absolute(part, root) for part in parts if part.startswith("./")]
    for source in sources:
        if os.path.isfile(source):
            used.append(source)
            continue
        files = sorted(_files_below(source, nested=not is_text))
        if is_text:
            used += [path for path, _ in files]
        else:  # Notes beside the images are no part of the data.
            used += [path for path, _ in files if path.endswith(tables)]
            files = [each for each in files if each[0].lower().endswith(EXTENSIONS)]
        sizes += [(path[len(source) :].replace(os.sep, "/"), size) for path, size in files]
    return hash_of_files(sizes, used)


def _files_below(
    folder: str, *, nested: bool, parents: tuple[str, ...] = ()
) -> Iterator[tuple[str, int]]:
    """Yields each visible file with its size. Links are followed, except back up to a parent."""
    if (real := os.path.realpath(folder)) in parents:
        return
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if os.path.isfile(entry):
                yield entry.path, entry.stat().st_size
            elif nested:
                yield from _files_below(entry.path, nested=True, parents=(*parents, real))
