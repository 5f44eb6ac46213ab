"""From a table's names to files, even if they lack a folder or an extension, as ids do."""

import collections
import os
from pathlib import Path

from vit_jax.data.images.finding import PassedOver, find_pictures
from vit_jax.data.images.split_names import split_and_rest
from vit_jax.messages import InputError, listed, say


def as_written(table: Path, name: str) -> str:
    return os.path.normpath(table.parent / name.replace("\\", "/"))


def found_by_id(table: Path, names: list[str], splits: list[str]) -> list[str]:
    """A name that fits no picture stays as it is, and is then reported as a missing file."""
    written = [as_written(table, name) for name in names]
    if any(map(os.path.isfile, written)):
        return written
    pictures = collections.defaultdict(list)
    for path in find_pictures(table.parent, passed_over=PassedOver()):
        file = os.path.basename(path)
        for key in (file, os.path.splitext(file)[0]):
            pictures[key].append(path)

    def fitting(name: str, split: str) -> list[str]:
        *folders, last = name.replace("\\", "/").split("/")
        last = last if last in pictures else last.removesuffix(".0")  # As pandas may write an id.
        tail = "".join(f"{os.sep}{folder}" for folder in folders if folder != ".")
        found = [path for path in pictures.get(last, ()) if os.path.dirname(path).endswith(tail)]
        # Ids often start again in each split. The row's split, or the table's name, says which.
        wanted = split_and_rest(split)[0] or split_and_rest(table.stem)[0]
        own = [path for path in found if wanted and wanted in _splits_above(path, table.parent)]
        # A picture that is missing from `train` is never replaced by its namesake in `test`.
        return own or [
            p for p in found if not wanted or _splits_above(p, table.parent) <= {"train"}
        ]

    paths = []
    for name, split, fallback in zip(names, splits, written, strict=True):
        if len(found := fitting(name, split)) > 1:
            raise InputError(
                f"{table}: {name} fits several pictures. Write its folder and extension:"
                f"{listed(found, 5)}"
            )
        paths.append(found[0] if found else fallback)
    if example := next(
        (pair for pair in zip(names, paths, strict=True) if os.path.isfile(pair[1])), None
    ):
        say(f"Finding the pictures of {table} by their ids: {example[0]} is {example[1]}.")
    return paths


def _splits_above(path: str, root: Path) -> set[str]:
    folders = Path(path).relative_to(root).parent.parts
    return {split for split, rest in map(split_and_rest, folders) if split and not rest}
