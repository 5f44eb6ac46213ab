"""`splits.json.gz`: which examples a run has on which side.

While its source is unchanged, a run resumes and is scored on the examples that are listed here. So
a later change to a reader, or to the way that splits are chosen, cannot move an example.
"""

import contextlib
import dataclasses
import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from vit_jax.cache import cached_rows, digest, file_stamp, recall, remember
from vit_jax.data.decoding import EXTENSIONS, hash_of
from vit_jax.data.examples import Examples, joined
from vit_jax.data.sources import SPLIT_TABLE, is_files, open_source, tfds
from vit_jax.data.sources.parallel_text import open_parallel
from vit_jax.data.splitting import DataOptions
from vit_jax.files import write_whole
from vit_jax.messages import InputError
from vit_jax.workdir import upgrade
from vit_jax.workdir.metadata import Metadata

SPLITS_FILE = "splits.json.gz"


@dataclasses.dataclass(frozen=True)
class StoredSplits:
    contents: str  # A hash of the source's files, which no reader has a part in.
    ids: dict[str, list[str]]  # By split, in order. Paths are relative to the source's folder.
    labels: dict[str, list[int]]  # Empty for sentences.
    class_names: list[str]
    columns: dict[str, dict[str, list[int]]]  # By split: each example's "group" and "fold".
    left_out: dict[str, int]  # How many examples were left out, by the reason.

    @classmethod
    def of(cls, data: DataOptions, splits: dict[str, Any], left_out: dict[str, int]) -> Self:
        """Lists these splits, which are `Examples`, or `Pairs` of sentences."""
        images = {name: x for name, x in splits.items() if isinstance(x, Examples)}
        root = _root(data)
        ids = {name: [_relative(id, root) for id in x.ids] for name, x in splits.items()}
        labels = {name: x.labels.tolist() for name, x in images.items()}
        names = list(images["train"].class_names) if images else []
        columns: Any = {
            name: {key: x.columns[key].tolist() for key in ("group", "fold") if key in x.columns}
            for name, x in images.items()
        }
        return cls(_contents(data, ids if images else {}), ids, labels, names, columns, left_out)

    def restore(self, data: DataOptions) -> dict[str, Any] | None:
        """The same examples again, or None if the source has changed."""
        if self.contents != _contents(data, self.ids if self.labels else {}):
            return None
        return self._images(data) if self.labels else self._sentences(data)

    def _images(self, data: DataOptions) -> dict[str, Examples]:
        root = _root(data)
        ids = {name: [_absolute(id, root) for id in each] for name, each in self.ids.items()}
        files = [id for each in ids.values() for id in each]
        packaged = [x for x in (data.source, data.unlabelled) if x and not is_files(x)]
        others = [split for name in packaged for split in open_source(name, data.archive).values()]
        readers = joined([Examples.of_files(files), *others])
        readers = dataclasses.replace(readers, class_names=self.class_names)
        return {
            name: dataclasses.replace(
                readers,
                ids=ids[name],
                labels=np.array(labels, np.int32),
                columns={key: np.array(x) for key, x in self.columns[name].items()},
            )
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
    folder: Path | None, metadata: Metadata, data: DataOptions, wanted: str | None
) -> dict[str, Any] | None:
    """Gives a stored model's own splits, if they are unchanged and include `wanted`."""
    stored = StoredSplits.read(folder, metadata, data) if folder else None
    return stored.restore(data) if stored and wanted in (None, *stored.ids) else None


def _cache_key(metadata: Metadata) -> str:
    return digest("splits of", sorted(metadata.inputs.items()))


def _root(data: DataOptions) -> str:
    if not is_files(data.source):
        return os.sep
    return os.path.dirname(data.source) if os.path.isfile(data.source) else data.source


def _relative(id: str, root: str) -> str:
    """Makes an id portable. A file's starts with "./", unlike that of a dataset's row."""
    if not os.path.isabs(id):
        return id
    inside = id.startswith(root + os.sep)  # The usual case, in which this is far quicker.
    return "./" + (id[len(root) + 1 :] if inside else os.path.relpath(id, root)).replace(
        os.sep, "/"
    )


def _absolute(id: str, root: str) -> str:
    return os.path.normpath(os.path.join(root, id)) if id.startswith("./") else id


def _contents(data: DataOptions, ids: dict[str, list[str]]) -> str:
    """Hashes the name and size of each file in the sources, and the bytes of those in use."""
    root, listing = _root(data), list[Any]()
    used = [_absolute(id, root) for each in ids.values() for id in each if id.startswith("./")]
    for source in filter(None, (data.source, data.unlabelled)):
        if source.startswith("tfds:"):
            source = str(tfds.folder_of(source.removeprefix("tfds:"), data.archive))
        elif ids and not is_files(source):
            found = open_source(source, data.archive).values()
            listing += [
                (id, x.label(row), x.stamp(id)) for x in found for row, id in enumerate(x.ids)
            ]
        if os.path.isfile(source):
            used.append(source)
        elif os.path.isabs(source):
            files = sorted(_files_below(source, nested=bool(ids)))
            if ids and is_files(data.source):  # Notes beside the images are no part of the data.
                used += [path for path, _ in files if path.endswith(SPLIT_TABLE)]
                files = [each for each in files if each[0].lower().endswith(EXTENSIONS)]
            listing += [(path[len(source) :].replace(os.sep, "/"), size) for path, size in files]
            used += [] if ids else [path for path, _ in files]
    return digest(listing, _checksums(used))[:32]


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


def _checksums(paths: list[str]) -> np.ndarray:
    def checksum(path: str) -> int:
        try:
            with open(path, "rb") as file:
                return int(hashlib.file_digest(file, "sha256").hexdigest()[:16], 16)
        except OSError:
            return 0

    if not paths:
        return np.zeros(0, np.uint64)
    stamps = np.fromiter((hash_of(repr(file_stamp(path)).encode()) for path in paths), np.uint64)
    return cached_rows(
        "checksums",
        stamps,
        lambda rows: np.array([checksum(paths[row]) for row in rows], np.uint64),
    )
