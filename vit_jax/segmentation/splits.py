"""Which split each file of a folder is in: a word in its path says so, or a list of stems does."""

import collections
import dataclasses
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import SPLIT_NAMES, UNSPLIT
from vit_jax.datasets.sources.folder import PassedOver, find_images
from vit_jax.datasets.sources.names import plain, tidy_label
from vit_jax.messages import InputError, say_once
from vit_jax.text_files import read_lines

# A split's name as a word, as in `01_test`, `train2017`, `ValImages` or `trainannot`.
_CAPITAL = r"(?<=[a-z])(?=[A-Z])"
SPLIT_WORD = re.compile(
    rf"(?:(?<![A-Za-z])|{_CAPITAL})(?i:{'|'.join(sorted(SPLIT_NAMES, reverse=True))})"
    rf"(?:(?![A-Za-z])|{_CAPITAL}|(?=annot|set|data|img|image|mask|label|gt))"
)
SEPARATORS = "-_. "
_LIST_NAME = re.compile(
    rf"({'|'.join(SPLIT_NAMES)}|trainval)(list|set|split|ids|files|names|images)?(txt|lst|csv)"
)


@dataclasses.dataclass(frozen=True)
class File:
    """A file below a source. Its `folders` and `stem` lack the word that names its split."""

    path: str
    folders: tuple[str, ...]
    stem: str
    extension: str  # In lower case, with its dot.
    split: str = UNSPLIT
    split_folder: str = ""  # The name of the folder that gave the split.


def split_and_rest(name: str) -> tuple[str, str]:
    """Takes the split's word out of a name: `train_masks` gives "train" and "masks"."""
    words = list(SPLIT_WORD.finditer(name))
    if len(words) != 1:
        return UNSPLIT, name
    before = name[: words[0].start()].rstrip(SEPARATORS)
    after = name[words[0].end() :]
    rest = before + after if before else after.lstrip(SEPARATORS)
    return SPLIT_NAMES[words[0][0].lower()], rest


def files_below(root: Path) -> list[File]:
    """Lists every visible file. The innermost folder that names a split gives a file's split."""
    others = PassedOver()
    paths = [*find_images(root, passed_over=others), *others.files]
    if others.folders:
        raise InputError(f"{next(iter(others.folders.values()))}.")
    files = [_file(root, path) for path in paths]

    # A stem gives the split only where nearly all do, since `train_7.jpg` may show a train.
    unsplit = [x for x in files if x.split == UNSPLIT and x.extension in EXTENSIONS]
    counts = collections.Counter(split_and_rest(file.stem)[0] for file in unsplit)
    stems_name_splits = counts.pop(UNSPLIT, 0) < 0.1 * len(unsplit) and len(counts) > 1

    def without_word(file: File) -> File:
        split, rest = split_and_rest(file.stem)
        if split == file.split or (stems_name_splits and file.split == UNSPLIT):
            return dataclasses.replace(file, split=split, stem=rest)
        return file

    return list(map(without_word, files))


def _file(root: Path, path: str) -> File:
    *names, name = unicodedata.normalize("NFC", path[len(str(root)) :]).strip(os.sep).split(os.sep)
    stem, extension = os.path.splitext(name)
    split = UNSPLIT
    split_folder = ""
    folders = []
    for folder in names:
        named, rest = split_and_rest(folder)
        if named != UNSPLIT:
            split = named
            split_folder = folder
        if rest:
            folders.append(rest)
    return File(path, tuple(folders), stem, extension.lower(), split, split_folder)


# Lists of stems, such as Pascal VOC's `ImageSets/Segmentation/train.txt`.


def with_listed_splits(images: Sequence[File], files: Sequence[File]) -> list[File]:
    """Gives the images the splits of the lists among `files`. Lists divide only training images.

    If there is a list for `train`, the images that no list names are left out.
    """
    if any(image.split == "val" for image in images):
        return list(images)
    open_images = [image for image in images if image.split != "test"]
    by_folder = _lists_by_folder(files)
    readings = {folder: _read_lists(lists, open_images) for folder, lists in by_folder.items()}
    readings = {folder: splits for folder, splits in readings.items() if splits}
    if not readings:
        return list(images)
    first, *others = readings
    splits = readings[first]
    for other in others:
        if readings[other] != splits:
            raise InputError(
                f"The lists in {first} and in {other} split the images differently. Move one set "
                "of lists out of the source."
            )
    rest = "" if "train" in splits.values() else "train"
    kept = []
    for image in images:
        if split := "test" if image.split == "test" else splits.get(image.path, rest):
            kept.append(dataclasses.replace(image, split=split))
    if len(kept) < len(images):
        count = len(images) - len(kept)
        say_once(f"Leaving out the {count:,} image(s) that no list in {first} names.")
    return kept


def _lists_by_folder(files: Sequence[File]) -> dict[str, dict[str, str]]:
    """Finds the lists. Each folder has the paths of its lists, with the split of each."""
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for file in files:
        folder, name = os.path.split(file.path)
        if file.extension not in EXTENSIONS and (match := _LIST_NAME.fullmatch(plain(name))):
            found[folder][file.path] = SPLIT_NAMES.get(match[1], "trainval")
    # Pascal VOC has a folder of lists for each of its tasks.
    for_masks = [folder for folder in found if "seg" in os.path.basename(folder).lower()]
    return {folder: found[folder] for folder in for_masks or found}


def _read_lists(lists: dict[str, str], images: Sequence[File]) -> dict[str, str]:
    """Returns the split of each image that these lists name, by the image's path."""
    by_ending = collections.defaultdict(list)  # By each ending of a path, without the extension.
    for image in images:
        parts = unicodedata.normalize("NFC", os.path.splitext(image.path)[0]).split(os.sep)
        for start in range(len(parts)):
            by_ending["/".join(parts[start:])].append(image.path)

    splits: dict[str, str] = {}
    for file, split in lists.items():
        for path in _listed_images(file, by_ending) if split != "trainval" else ():
            if splits.setdefault(path, split) != split:
                raise InputError(
                    f"{file} names {path}, which is listed for {splits[path]} too. Remove it from "
                    "one of the lists."
                )
    if "train" not in splits.values():
        for file in (file for file, split in lists.items() if split == "trainval"):
            splits = dict.fromkeys(_listed_images(file, by_ending), "train") | splits
    return splits


def _listed_images(file: str, by_ending: dict[str, list[str]]) -> list[str]:
    """Reads one list. What stands above the first known image is a title or a header."""
    lines = [line.strip() for line in read_lines(Path(file))]
    found: list[str] = []
    for number, line in enumerate(lines, start=1):
        paths = _images_named_by(line, by_ending)
        if len(paths) > 1:
            raise InputError(
                f"{file}, line {number} may mean {paths[0]} or {paths[1]}. Give its folder too."
            )
        is_remark = not plain(line) or line.startswith("#") or line == lines[0]
        if found and not paths and not is_remark:
            raise InputError(
                f"{file}, line {number} names no image of the source: {line!r}. Correct the line, "
                "or remove it."
            )
        found += paths
    if not found:
        say_once(
            f"Note: {file} is not used, since it names none of the images that it could split."
        )
    return found


def _images_named_by(line: str, by_ending: dict[str, list[str]]) -> list[str]:
    """Finds a line's image. The line has a stem, a name or a path, and perhaps further cells."""
    for cell in (line, *re.split(r"[,;\t]", line)[:2], *line.split()[:1]):
        name = tidy_label(cell.strip(' "')).replace("\\", "/").removeprefix("./").lstrip("/")
        stem, extension = os.path.splitext(name)
        parts = (stem if extension.lower() in EXTENSIONS else name).split("/")
        # A path from another machine has folders in front that are not here.
        for start in range(len(parts)):
            if paths := by_ending.get("/".join(parts[start:])):
                return paths
    return []
