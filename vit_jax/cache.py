"""The cache folder: decoded pixels, features and compiled code. All of it is safe to delete."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

Arrays = dict[str, np.ndarray]

MAX_ARRAY_BYTES = 5 * 2**30  # For all entries together.
MAX_ROW_BYTES = 2**29  # Past this, an entry keeps only the rows that were last asked for.


def cache_folder(name: str) -> Path:
    root = os.environ.get("ANNOTATED_VIT_CACHE") or platformdirs.user_cache_dir("annotated-vit")
    return Path(root).expanduser().absolute() / name


def digest(*parts: object) -> str:
    """Returns a SHA-256 of arrays, and of anything whose `repr` is its whole content."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(repr((part.dtype.name, part.shape)).encode())
            total.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            total.update(repr(part).encode())
    return total.hexdigest()


def checksum(arrays: Arrays) -> str:
    """Returns a SHA-256 of named arrays, whatever their order."""
    return digest(*(part for name in sorted(arrays) for part in (name, np.asarray(arrays[name]))))


def file_stamp(path: str | Path) -> tuple[object, ...]:
    """Identifies a file and its version, without reading it, even if its times were reset."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # ValueError is for a name with a null byte.
        return ()
    return (
        os.path.abspath(path),
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )


def file_checksums(paths: list[str]) -> np.ndarray:
    """Returns a 64-bit hash of each file's bytes, from the cache if it can. Unreadable gives 0."""

    def hash_file(path: str) -> int:
        try:
            with open(path, "rb") as file:
                return int(hashlib.file_digest(file, "sha256").hexdigest()[:16], 16)
        except OSError:
            return 0

    def hash_rows(rows: np.ndarray) -> np.ndarray:
        return np.array([hash_file(paths[row]) for row in rows], np.uint64)

    if not paths:
        return np.zeros(0, np.uint64)
    stamps = np.array([int(digest(file_stamp(path))[:16], 16) for path in paths], np.uint64)
    return cached_rows("checksums", stamps, hash_rows)


def cached_arrays(key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Calls `compute` once for each key, which must cover everything that the result depends on."""
    arrays = recall(key)
    if arrays is None:
        arrays = compute()
        remember(key, arrays)
    return arrays


def cached_rows(key: str, ids: np.ndarray, compute: Callable[[np.ndarray], Any]) -> np.ndarray:
    """Returns a row for each id. `compute` gets the positions of the ids that are not cached."""
    entry = recall(key)
    unique_ids, first_positions = np.unique(ids, return_index=True)
    is_cached = np.isin(unique_ids, entry["ids"] if entry else ids[:0])
    new_positions = np.sort(first_positions[~is_cached])
    if entry is None or len(new_positions):
        new_rows = {"ids": ids[new_positions], "rows": np.asarray(compute(new_positions))}
        entry = _joined(new_rows, entry, ids) if entry else new_rows
        remember(key, entry)
    order = np.argsort(entry["ids"])
    return entry["rows"][order[np.searchsorted(entry["ids"], ids, sorter=order)]]


def _joined(new: Arrays, old: Arrays, wanted_ids: np.ndarray) -> Arrays:
    """Puts new rows before an entry's old ones, and drops the oldest that are not wanted now."""
    ids = np.concatenate([new["ids"], old["ids"]])
    rows = np.concatenate([new["rows"], old["rows"]])
    fits = np.arange(len(ids)) < MAX_ROW_BYTES // rows[:1].nbytes
    is_kept = fits | np.isin(ids, wanted_ids)
    return {"ids": ids[is_kept], "rows": rows[is_kept]}


def recall(key: str) -> Arrays | None:
    """Reads an entry, or returns None if it is missing or damaged.

    An entry has a checksum of its own, since the zip format's CRC misses damage to a shape.
    """
    path = _path_of(key)
    with contextlib.suppress(Exception), open(path, "rb") as file, np.load(file) as stored:
        arrays = dict(stored)
        if arrays.pop("checksum") == checksum(arrays):
            path.touch()  # `trim` deletes the entries that were used longest ago.
            return arrays
    return None


def remember(key: str, arrays: Arrays) -> None:
    """Writes an entry if it can. A full or read-only cache only costs time."""
    path = _path_of(key)
    draft = path.with_suffix(f".{secrets.token_hex(4)}.part")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                np.savez(file, allow_pickle=False, checksum=checksum(arrays), **arrays)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        for abandoned in path.parent.glob(f"{key}.*.part"):  # A killed process left it.
            abandoned.unlink(missing_ok=True)
        trim([*path.parent.glob("*.npz"), *path.parent.glob("*.part")], MAX_ARRAY_BYTES)


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        _path_of(key).unlink()


def _path_of(key: str) -> Path:
    return cache_folder("arrays") / f"{key}.npz"


def trim(files: list[Path], max_bytes: int) -> None:
    """Deletes the oldest files until the rest fit."""
    total_bytes = 0
    for file in sorted(files, key=lambda file: file.stat().st_mtime, reverse=True):
        total_bytes += file.stat().st_size
        if total_bytes > max_bytes:
            file.unlink(missing_ok=True)
