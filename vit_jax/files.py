"""Paths that the user names, their text files, and files that are written whole or not at all."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from vit_jax.messages import InputError


def local_path(name: str | Path, what: str) -> Path:
    """Gives an absolute path, and refuses a URL, which `Path` would take for a folder "gs:"."""
    if scheme := re.match(r"([A-Za-z][\w+.-]+):/", os.fspath(name)):
        raise InputError(
            f"{what} must be on this machine's file system, and {scheme[1]}:// is not supported. "
            "Mount the bucket (as gcsfuse does), or use a local folder and copy it."
        )
    return Path(name).expanduser().absolute()


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file atomically: a reader sees the old file or the new one, never a part."""
    path = Path(os.path.realpath(path))  # A link stays a link.
    partial = path.with_name(f".{path.name[:64]}.{os.getpid()}.part")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


# Users' text files are UTF-8, with or without a byte-order mark, with any line ending.


MAX_TABLE_BYTES = 2**28  # About five million rows.
MAX_CORPUS_BYTES = 2**30  # About seven million sentences.


def read_text(file: Path, limit: int, newline: str | None = None) -> str:
    """Reads UTF-8 text, with or without a byte-order mark, and refuses more than `limit` bytes."""
    try:
        if (size := file.stat().st_size) > limit:
            raise InputError(
                f"{file} has {size >> 20:,} MiB, and the limit is {limit >> 20:,}. Use part of it."
            )
        with open(file, encoding="utf-8-sig", newline=newline) as text:
            return text.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line} is not UTF-8. Save the file as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error


def read_lines(file: Path) -> list[str]:
    """Only a line feed ends a line, as for `wc -l`, unless the file has none.

    `str.splitlines` also splits at characters that occur inside sentences.
    """
    text = read_text(file, MAX_CORPUS_BYTES, newline="")
    text = text if "\n" in text else text.replace("\r", "\n")
    return text.removesuffix("\n").split("\n") if text else []
