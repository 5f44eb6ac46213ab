"""Which files in a folder are pictures."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from vit_jax.data.images.pictures import EXTENSIONS
from vit_jax.messages import InputError

# What file servers, operating systems and tools leave among a user's files, in lower case.
_LITTER = {
    *("@eadir", "@recycle", "@recently-snapshot", "@__thumb", "@tmp", "@sharebin", "@transcode"),
    *("#recycle", "#snapshot", "~snapshot", "$recycle.bin", "recycler", "lost+found", "__macosx"),
    *("system volume information", "network trash folder", "temporary items", "__pycache__"),
    *("thumbs.db", "desktop.ini"),
}


@dataclasses.dataclass
class PassedOver:
    files: list[str] = dataclasses.field(default_factory=list)  # Not named like a picture.
    folders: dict[str, str] = dataclasses.field(default_factory=dict)  # Why each was not listed.


def visible(folder: str | Path, rules: int = 2) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden ones and litter."""

    def shown(name: str) -> bool:
        litter = name.lower() in _LITTER if rules > 1 else name == "__MACOSX"
        return not litter and not name.startswith(".")

    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if shown(entry.name)]
    except OSError as error:
        raise InputError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    with contextlib.suppress(OSError):  # Such as a link that points to itself.
        return entry.is_dir()
    return False


def is_picture(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(EXTENSIONS) and not is_folder(entry)


def find_pictures(
    folder: str | Path,
    parents: tuple[str, ...] = (),
    passed_over: PassedOver | None = None,
    rules: int = 2,
) -> Iterator[str]:
    """Every picture at any depth. Links are followed, except back up to a folder being read.

    A folder that cannot be listed is an error, unless there is a `passed_over` to note it in.
    """
    real = os.path.realpath(folder)
    try:
        entries = [] if real in parents else visible(folder, rules)
    except InputError as error:
        if passed_over is None:
            raise
        entries, passed_over.folders[str(folder)] = [], str(error).rstrip(".")
    for entry in entries:
        if is_picture(entry):
            yield entry.path
        elif is_folder(entry):
            yield from find_pictures(entry.path, (*parents, real), passed_over, rules)
        elif passed_over:
            passed_over.files.append(entry.path)
