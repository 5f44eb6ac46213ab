"""Image folders: `SPLIT/CLASS/*`, or just `CLASS/*`."""

import os
import unicodedata
from pathlib import Path

from vit_jax.data.images.examples import SPLIT_NAMES, UNSPLIT, Source
from vit_jax.data.images.finding import PassedOver, find_pictures, is_folder, is_picture, visible
from vit_jax.data.images.split_names import split_and_rest, splits_among
from vit_jax.messages import InputError, listed, say


def open_folder(root: Path, rules: int = 2, *, loose: bool = False) -> Source:
    """With `loose`, a picture that is in no class folder is kept, and has the class name ""."""
    folders = list(filter(is_folder, visible(root, rules)))
    split_of = {
        e.name: SPLIT_NAMES[e.name.lower()] for e in folders if e.name.lower() in SPLIT_NAMES
    }
    if rules > 1:
        split_of = splits_among([entry.name for entry in folders])
        if len(split_of) < len(folders) and _hold_the_same_folders(folders):
            guessed = {entry.name: split_and_rest(entry.name)[0] or "" for entry in folders}
            if all(guessed.values()) and len(set(guessed.values())) > 1:
                split_of = guessed
            elif not split_of:
                say(
                    f"Warning: each folder in {root} holds the same folders, and is taken as a "
                    "class. If they are splits, name them train, val and test."
                )
    named = [entry for entry in folders if entry.name in split_of]
    # "train" may also be a class, beside "car" and "bus". Then it holds pictures, not folders.
    with_classes = [
        entry
        for entry in named
        if any(map(is_folder, visible(entry.path, rules)))
        and (named == folders or not any(map(is_picture, visible(entry.path, rules))))
    ]
    if loose and (named == folders or len(set(split_of.values())) > 1):
        with_classes = named
    others = [e for e in folders if e not in named and any(find_pictures(e.path, rules=rules))]
    if rules > 1 and not with_classes and len(set(split_of.values())) > 1:
        tables = sorted(
            file.name for file in root.iterdir() if file.suffix.lower() in (".csv", ".tsv")
        )
        fix = (
            f"name its table as the source:{listed(root / t for t in tables)}"
            if tables
            else ("put the pictures in class folders, or give a table of file names and labels.")
        )
        raise InputError(
            f"In {root}, {' and '.join(split_of)} look like splits, but hold no class folders. If "
            f"they are classes, rename them. If not, {fix}"
        )
    if len(named) == len(with_classes) == 1 and others:
        raise InputError(
            f"In {root}, {named[0].name} may be a split, or a class beside {others[0].name}. If it "
            f"is a split, name {named[0].path} as the source. If it is a class, rename it."
        )
    splits: dict[str, list[tuple[str, str]]] = {}
    if with_classes:
        for entry in folders:
            if entry in with_classes:
                pairs = _labelled(entry.path, rules, loose)
                splits.setdefault(split_of[entry.name], []).extend(pairs)
            else:
                say(f"Warning: leaving out {entry.path}: it is not a split with class folders.")
    else:
        splits[UNSPLIT] = _labelled(str(root), rules, loose)
    if loose and not any(splits.values()):
        raise InputError(f"{root} has no pictures.")
    if not any(splits.values()):
        raise InputError(
            f"{root} has no pictures in class folders. Lay it out as CLASS/picture.jpg, or as "
            "train/CLASS/picture.jpg with val/ or test/ beside train/. Pictures without labels "
            "can be named by predict --labels, or learned from by --config=simclr."
        )
    return Source.of_files(splits)


def _hold_the_same_folders(folders: list[os.DirEntry[str]]) -> bool:
    inner = [
        {entry.name for entry in visible(folder.path) if is_folder(entry)} for folder in folders[:5]
    ]
    return len(inner) > 1 and len(set.intersection(*inner)) > 1


def _labelled(folder: str, rules: int, keep_loose: bool) -> list[tuple[str, str]]:
    entries, pairs, left = visible(folder, rules), [], PassedOver()
    inner = list(filter(is_folder, entries))
    if rules > 1 and [entry.name for entry in inner] == [os.path.basename(folder)]:
        return _labelled(
            inner[0].path, rules, keep_loose
        )  # As unpacking an archive often leaves it.
    for entry in inner:
        paths = list(find_pictures(entry.path, (os.path.realpath(folder),), left, rules))
        if left.folders:
            raise InputError(f"{next(iter(left.folders.values()))}.")
        if not paths:
            say(f"Warning: leaving out {entry.path}: it has no pictures.")
        # macOS spells "é" in a file name as two characters, and other systems as one.
        pairs += [(path, unicodedata.normalize("NFC", entry.name)) for path in paths]
    if keep_loose:
        pairs += [(entry.path, "") for entry in entries if is_picture(entry)]
    elif pairs and (loose := sum(map(is_picture, entries))):
        say(f"Warning: leaving out {loose} picture(s) in {folder} that are in no class folder.")
    if left.files:
        say(
            f"Passed over {len(left.files):,} file(s) without a picture's extension:"
            f"{listed(left.files, 3)}"
        )
    return pairs
