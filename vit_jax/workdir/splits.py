"""`splits.json.gz`: which examples a run has on which side.

While its source is unchanged, a run resumes and is scored on the examples that are listed here. So
a later change to a reader, or to the way that splits are chosen, cannot move an example.
"""

import contextlib
import dataclasses
import gzip
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from vit_jax.cache import digest, file_checksums, recall, remember
from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import Examples, joined
from vit_jax.data.sources import SPLIT_TABLE, is_files, is_loose, open_source
from vit_jax.data.sources.parallel_text import open_parallel
from vit_jax.data.sources.table import NONE, TableOptions
from vit_jax.data.splitting import DataOptions
from vit_jax.data.subjects import SUBJECT
from vit_jax.files import relative_path, write_whole
from vit_jax.messages import InputError
from vit_jax.own_code import is_reference
from vit_jax.workdir import upgrade
from vit_jax.workdir.metadata import Metadata

SPLITS_FILE = "splits.json.gz"


@dataclasses.dataclass(frozen=True)
class StoredSplits:
    contents: str  # A hash of the source's files, which no reader has a part in.
    ids: dict[str, list[str]]  # By split, in order. Paths are relative to the source's folder.
    labels: dict[str, list[int]]  # Empty for sentences.
    class_names: list[str]
    columns: dict[str, dict[str, list[Any]]]  # By split: each example's group, fold and subjects.
    left_out: dict[str, int]  # How many examples were left out, by the reason.
    identities: list[str]  # Of the sources that have an index.
    scanned: bool  # Whether the training images were all read before the first step.

    @classmethod
    def of(
        cls,
        data: DataOptions,
        splits: dict[str, Any],
        left_out: dict[str, int],
        scanned: bool = True,
    ) -> Self:
        """Lists these splits, which are `Examples`, or `Pairs` of sentences."""
        images = {name: x for name, x in splits.items() if isinstance(x, Examples)}
        root = _root(data)
        ids = {name: [_relative(id, root) for id in x.ids] for name, x in splits.items()}
        labels = {name: x.labels.tolist() for name, x in images.items()}
        names = list(images["train"].class_names) if images else []
        dense = bool(images) and images["train"].dense
        names = [_relative(name, root) for name in names] if dense else names
        columns: Any = {
            name: {
                key: column.tolist()
                for key, column in x.columns.items()
                if key in ("group", "fold") or key.startswith(SUBJECT)
            }
            for name, x in images.items()
        }
        identities = sorted({each for x in images.values() for each in x.identities})
        contents = _contents(
            data, ids | {"masks": names if dense else []} if images else {}, scanned
        )
        return cls(contents, ids, labels, names, columns, left_out, identities, scanned)

    def restore(self, data: DataOptions, kind: str = "required") -> dict[str, Any] | None:
        """The same examples again, or None if the source has changed. `kind` is `Task.labels`."""
        files = self.ids | {"masks": self.class_names if kind == "masks" else []}
        if self.contents != _contents(data, files if self.labels else {}, self.scanned):
            return None
        return self._images(data, kind) if self.labels else self._sentences(data)

    def _images(self, data: DataOptions, kind: str) -> dict[str, Examples] | None:
        root, parts = _root(data), list[Examples]()
        if not is_loose(data.source):
            parts += data.open(kind).values()
        if data.unlabelled and not is_loose(data.unlabelled):
            parts += open_source(
                data.unlabelled, "", "optional", TableOptions(label_column=NONE)
            ).values()
        if not {each for part in parts for each in part.identities} >= set(self.identities):
            return None
        ids = {name: [_absolute(id, root) for id in each] for name, each in self.ids.items()}
        rows = {id: row for row, id in enumerate(id for part in parts for id in part.ids)}
        files = list(dict.fromkeys(id for each in ids.values() for id in each if id not in rows))
        if files and not (
            is_loose(data.source) or is_loose(data.unlabelled)
        ):  # A shard's new name.
            return None
        rows |= {id: row for row, id in enumerate(files, len(rows))}
        whole = joined([*parts, Examples.of_files(files)] if files else parts)
        names = [_absolute(x, root) if kind == "masks" else x for x in self.class_names]
        whole = dataclasses.replace(whole, class_names=names, dense=kind == "masks")
        return {
            name: dataclasses.replace(
                whole.take(np.array([rows[id] for id in ids[name]], int)),
                labels=np.array(labels, np.int32),
            ).with_columns({key: np.array(x) for key, x in self.columns[name].items()})
            for name, labels in self.labels.items()
        }

    def _sentences(self, data: DataOptions) -> dict[str, Any]:
        found = {
            id: (pairs, row)
            for pairs in open_parallel(data.source, data.languages).values()
            for row, id in enumerate(pairs.ids)
        }
        return {
            name: found[ids[0]][0].take([found[id][1] for id in ids])
            for name, ids in self.ids.items()
        }

    def write(self, folder: Path) -> None:
        write_whole(folder / SPLITS_FILE, self._encoded())

    def remember(self, metadata: Metadata) -> None:
        """Keeps the lists in this machine's cache, since an export holds no names of files."""
        remember(_cache_key(metadata), {"splits": np.frombuffer(self._encoded(), np.uint8)})

    def _encoded(self) -> bytes:
        return gzip.compress(json.dumps(vars(self)).encode(), compresslevel=1, mtime=0)

    @classmethod
    def read(cls, folder: Path, metadata: Metadata, data: DataOptions) -> Self | None:
        """Reads the splits of the run or the export in this folder, if they are known."""
        try:
            if (file := folder / SPLITS_FILE).is_file():
                return cls(**json.loads(gzip.decompress(file.read_bytes())))
        except (OSError, EOFError, ValueError, TypeError, zlib.error) as error:
            raise InputError(f"{file} is damaged ({error}). Restore it, or delete it.") from error
        if cached := recall(_cache_key(metadata)):
            return cls(**json.loads(gzip.decompress(cached["splits"].tobytes())))
        if not (recovered := upgrade.splits(folder, data)):
            return None
        (stored := cls.of(data, recovered, {})).remember(metadata)
        return stored


def restored_splits(
    folder: Path | None, metadata: Metadata, data: DataOptions, kind: str, wanted: str | None
) -> dict[str, Any] | None:
    """Gives a stored model's own splits, if they are unchanged and include `wanted`."""
    stored = StoredSplits.read(folder, metadata, data) if folder else None
    return stored.restore(data, kind) if stored and wanted in (None, *stored.ids) else None


def _cache_key(metadata: Metadata) -> str:
    return digest("splits of", sorted(metadata.inputs.items()))


def _root(data: DataOptions) -> str:
    if not is_files(data.source) or is_reference(data.source):
        return os.sep
    return os.path.dirname(data.source) if os.path.isfile(data.source) else data.source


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


def _contents(data: DataOptions, ids: dict[str, list[str]], scanned: bool) -> str:
    """Hashes each loose file's name and size and, if they were scanned, the used ones' bytes."""
    root, listing, used = _root(data), list[Any](), list[str]()
    sources = [
        x for x in (data.source, data.unlabelled) if is_loose(x) or (is_files(x) and not ids)
    ]
    if sources and scanned:
        used = [_absolute(id, root) for each in ids.values() for id in each if id.startswith("./")]
    for source in sources:
        if os.path.isfile(source):
            used.append(source)
            continue
        files = sorted(_files_below(source, nested=bool(ids)))
        if ids:  # Notes beside the images are no part of the data.
            used += [path for path, _ in files if path.endswith(SPLIT_TABLE)]
            files = [each for each in files if each[0].lower().endswith(EXTENSIONS)]
        listing += [(path[len(source) :].replace(os.sep, "/"), size) for path, size in files]
        used += [] if ids else [path for path, _ in files]
    return digest(listing, file_checksums(used))[:32]


def _files_below(
    folder: str, *, nested: bool, parents: tuple[str, ...] = ()
) -> Iterator[tuple[str, int]]:
    """Each visible file with its size. Links are followed, except back up to a parent."""
    if (real := os.path.realpath(folder)) in parents:
        return
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if os.path.isfile(entry):
                yield entry.path, entry.stat().st_size
            elif nested:
                yield from _files_below(entry.path, nested=True, parents=(*parents, real))
