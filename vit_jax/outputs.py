"""A command replaces only its own earlier output, which it knows by a mark in the file."""

import contextlib
import os
from pathlib import Path

from vit_jax.messages import InputError

_MARK_WITHIN_BYTES = 2**20  # Formats keep their metadata at the start or at the end.


def output_mark(command: str) -> str:
    """Returns the text that a command puts in the metadata of a file that it may replace later."""
    return f"Written by annotated-vit {command}."


def require_replaceable(path: Path, command: str) -> None:
    """Raises unless `path` is free, is an empty file, or has this command's mark."""
    if not os.path.lexists(path):
        return
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                start = file.read(_MARK_WITHIN_BYTES)
                file.seek(max(0, path.stat().st_size - _MARK_WITHIN_BYTES))
                end = file.read()
            if not start or output_mark(command).encode() in start + end:
                return
    raise InputError(
        f"{path} exists already, and {command} will not replace it. Delete it, or choose another "
        "--out."
    )
