"""Image folders: `SPLIT/CLASS/*`, or just `CLASS/*`."""

import os
import unicodedata
from pathlib import Path

from vit_jax.data.images.examples import SPLIT_NAMES, UNSPLIT, Source
from vit_jax.data.images.pictures import find_pictures, is_picture, visible
from vit_jax.messages import InputError, say


def open_folder(root: Path) -> Source:
    folders = [entry for entry in visible(root) if entry.is_dir()]
    named = [entry for entry in folders if entry.name.lower() in SPLIT_NAMES]
    # "train" may also be a class, beside "car" and "bus". Then it holds pictures, not folders.
    with_classes = [
        entry
        for entry in named
        if any(inner.is_dir() for inner in visible(entry.path))
        and (named == folders or not any(map(is_picture, visible(entry.path))))
    ]
    others = [entry for entry in folders if entry not in named and any(find_pictures(entry.path))]
    if len(named) == len(with_classes) == 1 and others:
        raise InputError(
            f"In {root}, {named[0].name} may be a split, or a class beside {others[0].name}. If it "
            f"is a split, name {named[0].path} as the source. If it is a class, rename it."
        )
    splits: dict[str, list[tuple[str, str]]] = {}
    if with_classes:
        for entry in folders:
            if entry in with_classes:
                splits.setdefault(SPLIT_NAMES[entry.name.lower()], []).extend(_labelled(entry.path))
            else:
                say(f"Warning: leaving out {entry.path}: it is not a split with class folders.")
    else:
        splits[UNSPLIT] = _labelled(str(root))
    if not any(splits.values()):
        raise InputError(
            f"{root} has no pictures in class folders. Lay it out as CLASS/picture.jpg, or as "
            "train/CLASS/picture.jpg with val/ or test/ beside train/."
        )
    return Source.of_files(splits)


def _labelled(folder: str) -> list[tuple[str, str]]:
    entries = visible(folder)
    pairs = []
    for entry in filter(os.DirEntry.is_dir, entries):
        paths = list(find_pictures(entry.path, parents=(os.path.realpath(folder),)))
        if not paths:
            say(f"Warning: leaving out {entry.path}: it has no pictures.")
        # macOS spells "é" in a file name as two characters, and other systems as one.
        pairs += [(path, unicodedata.normalize("NFC", entry.name)) for path in paths]
    if pairs and (loose := sum(map(is_picture, entries))):
        say(f"Warning: leaving out {loose} picture(s) in {folder} that are in no class folder.")
    return pairs
