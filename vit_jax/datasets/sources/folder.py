"""Finds the images in a folder. As a source, its layout is `SPLIT/CLASS/*` or `CLASS/*`."""

import contextlib
import dataclasses
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import UNSPLIT, Source
from vit_jax.data.joining import source_of_files
from vit_jax.datasets.sources.names import require_one_set_each, split_and_rest, splits_among
from vit_jax.messages import InputError, listed, say

_TABLES = (".csv", ".tsv", ".jsonl")
_OTHER_FORMATS = (".dcm", ".nii", ".jp2", ".jxl", ".exr", ".tga", ".dng", ".cr2", ".nef", ".arw")


def open_folder(root: Path, *, loose: bool = False) -> Source:
    """Reads class folders. With `loose`, an image outside them is kept, with the class name ""."""
    folders = list(filter(is_folder, visible(root)))
    split_of = _split_folders(root, folders, loose)
    splits: dict[str, list[tuple[str, str]]] = {}
    if not split_of:
        splits[UNSPLIT] = _labelled(str(root), loose)
    for entry in folders if split_of else ():
        if entry.name in split_of:
            splits.setdefault(split_of[entry.name], []).extend(_labelled(entry.path, loose))
        else:
            say(f"Warning: leaving out {entry.path}: it is not a split with class folders.")
    if loose and not any(splits.values()):
        raise InputError(f"{root} has no images.")
    if not any(splits.values()):
        raise InputError(
            f"{root} has no images in class folders. Lay it out as CLASS/image.jpg, or as "
            "train/CLASS/image.jpg with val/ or test/ beside train/. If the images have no labels, "
            "label them with the label command, classify them with predict --labels, or pretrain "
            "on them with --config=simclr."
        )
    return source_of_files(splits)


def _split_folders(root: Path, folders: list[os.DirEntry[str]], loose: bool) -> dict[str, str]:
    """Returns the split that each folder holds, or nothing if the folders are classes."""
    split_of = splits_among([entry.name for entry in folders])
    if len(split_of) < len(folders) and _hold_the_same_folders(folders):
        guessed = {entry.name: split_and_rest(entry.name)[0] or "" for entry in folders}
        if all(guessed.values()) and len(set(guessed.values())) > 1:
            split_of = guessed
    names_several_splits = len(set(split_of.values())) > 1
    named = [entry for entry in folders if entry.name in split_of]
    # "train" may also be a class, beside "car" and "bus". That class holds images, not folders.
    with_classes = [
        entry
        for entry in named
        if any(map(is_folder, visible(entry.path)))
        and (named == folders or not any(map(is_image, visible(entry.path))))
    ]
    if loose and (named == folders or names_several_splits):
        with_classes = named
    if not with_classes and names_several_splits:
        tables = sorted(file for file in root.iterdir() if file.suffix.lower() in _TABLES)
        if tables:
            fix = f"name its table as the source:{listed(tables)}"
        else:
            fix = "put the images in class folders, or give a table of file names and labels."
        raise InputError(
            f"In {root}, {' and '.join(split_of)} look like splits, but hold no class folders. If "
            f"they are classes, rename them. If not, {fix}"
        )
    others = [entry for entry in folders if entry not in named and any(find_images(entry.path))]
    if len(named) == len(with_classes) == 1 and others:
        raise InputError(
            f"In {root}, {named[0].name} may be a split, or a class beside {others[0].name}. If it "
            f"is a split, name {named[0].path} as the source. If it is a class, rename it."
        )
    split_of = {entry.name: split_of[entry.name] for entry in with_classes}
    if not loose:  # Where labels are optional, the images may never be scored.
        require_one_set_each(root, split_of)
    return split_of


def _hold_the_same_folders(folders: list[os.DirEntry[str]]) -> bool:
    inner = [
        {entry.name for entry in visible(folder.path) if is_folder(entry)} for folder in folders[:5]
    ]
    return len(inner) > 1 and len(set.intersection(*inner)) > 1


def _labelled(folder: str, keep_loose: bool) -> list[tuple[str, str]]:
    """Returns the path and the class of each image in a folder of class folders."""
    entries = visible(folder)
    pairs = []
    left = PassedOver()
    inner = list(filter(is_folder, entries))
    if [entry.name for entry in inner] == [os.path.basename(folder)]:
        return _labelled(inner[0].path, keep_loose)  # As unpacking an archive often leaves it.
    for entry in inner:
        passed_before = len(left.files)
        paths = list(find_images(entry.path, (os.path.realpath(folder),), left))
        if left.folders:
            raise InputError(f"{next(iter(left.folders.values()))}.")
        if not paths:
            _refuse_other_formats(entry.path, left.files[passed_before:])
            say(f"Warning: leaving out {entry.path}: it has no images.")
        # macOS spells "é" in a file name as two characters, and other systems as one.
        pairs += [(path, unicodedata.normalize("NFC", entry.name)) for path in paths]
    if keep_loose:
        pairs += [(entry.path, "") for entry in entries if is_image(entry)]
    elif pairs and (loose := sum(map(is_image, entries))):
        say(f"Warning: leaving out {loose} image(s) in {folder} that are in no class folder.")
    if left.files:
        say(
            f"Passed over {len(left.files):,} file(s) without an image's extension:"
            f"{listed(left.files, 3)}"
        )
    return pairs


def _refuse_other_formats(folder: str, files: list[str]) -> None:
    """Refuses a class whose images are all in formats that are not read, since it would be lost."""
    if found := [file for file in files if file.lower().endswith(_OTHER_FORMATS)]:
        raise InputError(
            f"{folder} has only images of a kind that is not read:{listed(found, 3)}\nConvert them "
            "to PNG, JPEG or TIFF. If the folder is not a class, move it out."
        )


# Which files in a folder are images.


# What file servers, operating systems and tools leave among a user's files, in lower case.
_LITTER = {
    *("@eadir", "@recycle", "@recently-snapshot", "@__thumb", "@tmp", "@sharebin", "@transcode"),
    *("#recycle", "#snapshot", "~snapshot", "$recycle.bin", "recycler", "lost+found", "__macosx"),
    *("system volume information", "network trash folder", "temporary items", "__pycache__"),
    *("thumbs.db", "desktop.ini"),
}


@dataclasses.dataclass
class PassedOver:
    files: list[str] = dataclasses.field(default_factory=list)  # Not named like an image.
    folders: dict[str, str] = dataclasses.field(default_factory=dict)  # Why each was not listed.


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """Lists a folder by name, without hidden files and those that file servers leave."""

    def shown(name: str) -> bool:
        return name.lower() not in _LITTER and not name.startswith(".")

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


def is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(EXTENSIONS) and not is_folder(entry)


def find_images(
    folder: str | Path,
    parents: tuple[str, ...] = (),
    passed_over: PassedOver | None = None,
) -> Iterator[str]:
    """Yields every image at any depth. Links are followed, except back up to a parent.

    A folder that cannot be listed is an error, unless there is a `passed_over` to note it in.
    """
    real = os.path.realpath(folder)
    try:
        entries = [] if real in parents else visible(folder)
    except InputError as error:
        if passed_over is None:
            raise
        entries = []
        passed_over.folders[str(folder)] = str(error).rstrip(".")
    for entry in entries:
        if is_image(entry):
            yield entry.path
        elif is_folder(entry):
            yield from find_images(entry.path, (*parents, real), passed_over)
        elif passed_over:
            passed_over.files.append(entry.path)


# The images that a command's PATH arguments name.


def named_images(paths: Iterable[str | Path]) -> Iterator[tuple[str, str]]:
    """Expands a command's PATH arguments to (file, "") pairs, or (folder, why it has no images)."""
    for path in map(os.path.expanduser, paths):
        left = PassedOver()
        files = list(find_images(path, passed_over=left)) if os.path.isdir(path) else [path]
        if left.files:
            say(
                f"Passed over {len(left.files):,} file(s) without an image's extension. To read "
                f"such a file anyway, name it:{listed(left.files, 5)}"
            )
        if not files and not left.folders:
            left.folders[path] = "this folder has no images"
        yield from ((file, "") for file in files)
        yield from left.folders.items()
