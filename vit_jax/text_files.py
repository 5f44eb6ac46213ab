"""Users' text files and tables: how they are read, and how a cell is written.

A text file is UTF-8, with or without a byte-order mark, and with any line ending.
"""

import os
import re
from pathlib import Path

from vit_jax.messages import InputError, printable

MAX_TABLE_BYTES = 2**28  # About five million rows.
MAX_CORPUS_BYTES = 2**30  # About seven million sentences.


def read_text(file: Path, limit: int, newline: str | None = None) -> str:
    """Reads UTF-8 text, with or without a byte-order mark, and refuses more than `limit` bytes."""
    try:
        size = file.stat().st_size
        if size > limit:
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
    """Returns a file's lines. Only a line feed ends one, unless the file has no line feed.

    `str.splitlines` also splits at characters that occur inside sentences.
    """
    text = read_text(file, MAX_CORPUS_BYTES, newline="")
    text = text if "\n" in text else text.replace("\r", "\n")
    return text.removesuffix("\n").split("\n") if text else []


def relative_path(path: str | Path, start: str | Path) -> str:
    """Returns the path from `start`, or the absolute path if it is on another Windows drive."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def as_cell(value: object) -> str:
    """Returns a CSV cell, with an apostrophe before text that a spreadsheet would run."""
    if isinstance(value, int | float):  # A negative number is no formula.
        return str(value)
    # Spreadsheets in many countries also start a new cell at a semicolon.
    return re.sub(r'(^|;)(?=[\s"]*[-=+@])', r"\1'", printable(str(value)))


def from_cell(cell: str) -> str:
    """Undoes `as_cell`."""
    return re.sub(r"""(^|;)'(?=[\s"]*[-=+@])""", r"\1", cell)
