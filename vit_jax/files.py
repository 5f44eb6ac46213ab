"""Paths that the user names, and files that are written whole or not at all."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from vit_jax.messages import InputError


def local_path(name: str | Path, what: str) -> Path:
    """`Path` would take gs://bucket for a folder called "gs:". It also drops one of the slashes."""
    if scheme := re.match(r"([A-Za-z][\w+.-]+):/", os.fspath(name)):
        raise InputError(
            f"{what} must be on this machine's file system, and {scheme[1]}:// is not supported. "
            "Mount the bucket (as gcsfuse does), or use a local folder and copy it."
        )
    return Path(name).expanduser().absolute()


def write_whole(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, and a failed write leaves the old one."""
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
