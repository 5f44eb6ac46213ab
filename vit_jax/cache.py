"""The cache folder: decoded pixels, features and compiled code. All of it is safe to delete."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs

Arrays = dict[str, np.ndarray]

MAX_ARRAY_BYTES = 5 * 2**30
MAX_ROW_BYTES = 2**28  # Past this, an entry keeps only the rows that were last asked for.


def cache_folder(name: str) -> Path:
    root = os.environ.get("ANNOTATED_VIT_CACHE") or platformdirs.user_cache_dir("annotated-vit")
    return Path(root).expanduser().absolute() / name


def scratch_file() -> IO[bytes]:
    """A file without a name, on the cache's disk. The system's temporary folder may be memory."""
    cache_folder("arrays").mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=cache_folder("arrays"))


def digest(*parts: object) -> str:
    """A SHA-256 of arrays, and of anything whose `repr` is its whole content."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(repr((part.dtype.name, part.shape)).encode())
            total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            total.update(repr(part).encode())
    return total.hexdigest()


def checksum(arrays: Arrays) -> str:
    return digest(*(part for name in sorted(arrays) for part in (name, np.asarray(arrays[name]))))


def file_stamp(path: str | Path) -> tuple[object, ...]:
    """Tells a file from every other, and changes whenever it does, even if its times are reset."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # The second is for a name that no file can have.
        return ()
    return (
        os.path.abspath(path),
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )


def file_checksums(paths: list[str]) -> np.ndarray:
    """Hashes each file's bytes, unless it has done so before. An unreadable file has 0."""

    def checksum(path: str) -> int:
        try:
            with open(path, "rb") as file:
                return int(hashlib.file_digest(file, "sha256").hexdigest()[:16], 16)
        except OSError:
            return 0

    if not paths:
        return np.zeros(0, np.uint64)
    stamps = np.array([int(digest(file_stamp(path))[:16], 16) for path in paths], np.uint64)
    return cached_rows(
        "checksums",
        stamps,
        lambda rows: np.array([checksum(paths[row]) for row in rows], np.uint64),
    )


def cached_arrays(key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Calls `compute` once for each key, which must cover everything that the result depends on."""
    if (arrays := recall(key)) is None:
        remember(key, arrays := compute())
    return arrays


def cached_rows(key: str, ids: np.ndarray, compute: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Gives a cached row for each id. `compute` gets the indices of the ids that are new."""
    stored = recall(key) or {}
    unique, first = np.unique(ids, return_index=True)
    if len(new := np.sort(first[~np.isin(unique, stored.get("ids", ids[:0]))])):
        fresh = {"ids": ids[new], "rows": np.asarray(compute(new))}
        stored = {name: np.concatenate([x, stored.get(name, x[:0])]) for name, x in fresh.items()}
        room = np.arange(len(stored["ids"])) < MAX_ROW_BYTES // stored["rows"][:1].nbytes
        stored = {name: x[room | np.isin(stored["ids"], ids)] for name, x in stored.items()}
        remember(key, stored)
    order = np.argsort(stored["ids"])
    return stored["rows"][order[np.searchsorted(stored["ids"], ids, sorter=order)]]


def recall(key: str) -> Arrays | None:
    """Reads an entry, or gives None if it is missing or damaged.

    It has a checksum of its own, since the zip format's CRC misses damage to an array's shape.
    """
    path = cache_folder("arrays") / f"{key}.npz"
    with contextlib.suppress(Exception), open(path, "rb") as file, np.load(file) as stored:
        arrays = dict(stored)
        if arrays.pop("checksum") == checksum(arrays):
            path.touch()
            return arrays
    return None


def remember(key: str, arrays: Arrays) -> None:
    path = cache_folder("arrays") / f"{key}.npz"
    with contextlib.suppress(OSError):  # A full or read-only cache only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            np.savez(
                Path(scratch, path.name), allow_pickle=False, checksum=checksum(arrays), **arrays
            )
            Path(scratch, path.name).replace(path)
        trim(list(path.parent.glob("*.npz")), MAX_ARRAY_BYTES)


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        (cache_folder("arrays") / f"{key}.npz").unlink()


def trim(files: list[Path], max_bytes: int) -> None:
    """Deletes the oldest files until the rest fit."""
    for file in sorted(files, key=lambda file: -file.stat().st_mtime):
        max_bytes -= file.stat().st_size
        if max_bytes < 0:
            file.unlink(missing_ok=True)
