"""Finds out which of a folder's files are the images, and which are their masks.

There is one rule: an image and its mask share a stem, apart from a suffix that all masks have. A
few files are compared with those of like names, and each difference between two paths suggests two
patterns. The patterns that pair photographs with masks are the folder's readings.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from vit_jax.data.decoding import as_unreadable, formats
from vit_jax.data.rgb import check_size
from vit_jax.messages import UnreadableImage
from vit_jax.segmentation.patterns import Pattern, Reading
from vit_jax.segmentation.splits import File

T = TypeVar("T")

SAMPLED_FILES = 24  # How many files are compared with those of like names.
SAMPLED_PAIRS = 5  # How many of a reading's pairs are opened.
MAX_SUFFIX_WORDS = 3
FLAT = 0.7  # In a mask, at least this fraction of the pixels equal their neighbour.
FEW_COLOURS = 8

_IMAGE_WORD = re.compile(r"(?i)image|img|photo|rgb")
_MASK_WORD = re.compile(r"(?i)mask|seg|label|annot|truth|trimap|(?<![a-z])gt")
_INSTANCE_WORD = re.compile(r"(?i)object|instance")  # Such masks number things, and not classes.
_PREFIX = re.compile(r"(?i)(?:image|img|mask|segmentation|seg|label|gt)s?(?:[-_. ]+|(?![a-z]))")
_WORD_START = re.compile(r"(?<=[^-_. ])[-_. ]+|(?<=\d)(?=[^\W\d_])")


class _Name(NamedTuple):
    """One way to cut a file's stem in three."""

    file: File
    prefix: str
    core: str
    suffix: str


class _Guess(NamedTuple):
    """Two patterns, with the two files that suggested them."""

    images: Pattern
    masks: Pattern
    image: File
    mask: File


def find_readings(
    files: Sequence[File], images: Pattern | None = None, masks: Pattern | None = None
) -> list[Reading]:
    """Returns each way to read the files that is as likely as any. A given pattern is kept."""
    if images and masks:
        reading = Reading.of(images, masks, files)
        return [reading] if reading.pairs else []

    flatness = functools.cache(_flatness)
    readings: list[Reading] = []
    tried = set()
    for guess in sorted(_guesses(files), key=_complexity):
        patterns = images or guess.images, masks or guess.masks
        fits = patterns[0].match(guess.image) and patterns[1].match(guess.mask)
        is_known = any({guess.image, guess.mask} <= reading.files for reading in readings)
        if patterns in tried or is_known or not fits:
            continue
        if not (masks or _is_mask_of(*patterns, guess.image, guess.mask, flatness)):
            continue
        tried.add(patterns)
        reading = Reading.of(*patterns, files)
        # Any two names differ by some suffixes, so a single pair says nothing.
        least = 2 if reading.images.suffix else 1
        if len(reading.pairs) < least or 2 * len(reading.twins) > len(reading.pairs):
            continue
        votes = [_is_mask_of(*patterns, *pair, flatness) for pair in sampled_pairs(reading)]
        if masks or 2 * sum(votes) > len(votes):
            readings.append(reading)
    readings = _likeliest(readings, flatness)
    if masks:  # Any other set of masks has their stems too, and is not their images.
        return preferred(readings, lambda x: flatness(next(iter(x.pairs))) < FLAT)
    return readings


def sampled_pairs(reading: Reading) -> list[tuple[File, File]]:
    return _spread([(image, masks[0]) for image, masks in reading.pairs.items()], SAMPLED_PAIRS)


def preferred(items: list[T], is_better: Callable[[T], object]) -> list[T]:
    """Keeps the better items, or all of them if none is better."""
    return items if len(items) < 2 else list(filter(is_better, items)) or items


def _likeliest(readings: list[Reading], flatness: Callable[[File], float]) -> list[Reading]:
    def is_part_of(part: Reading, whole: Reading) -> bool:
        return part.files < whole.files

    def has_flat_masks(reading: Reading) -> bool:
        return any(flatness(mask) >= FLAT for _, mask in sampled_pairs(reading))

    readings = [x for x in readings if not any(is_part_of(x, other) for other in readings)]
    every_mask = set().union(*(reading.mask_files for reading in readings))
    readings = preferred(readings, lambda x: every_mask.isdisjoint(x.pairs))
    readings = preferred(readings, has_flat_masks)
    readings = preferred(readings, lambda x: not _INSTANCE_WORD.search(str(x.masks)))
    return preferred(readings, lambda x: _IMAGE_WORD.search(str(x.images)))


def _is_mask_of(
    images: Pattern, masks: Pattern, image: File, mask: File, flatness: Callable[[File], float]
) -> bool:
    """Says whether one file is the other's mask: by the patterns' words, or else by the pixels."""
    if mask.extension == ".json":
        return True
    is_called_mask = bool(_MASK_WORD.search(str(masks)))
    image_is_called_mask = bool(_MASK_WORD.search(str(images)))
    if is_called_mask != image_is_called_mask and not _IMAGE_WORD.search(str(images)):
        return is_called_mask
    if is_called_mask and not image_is_called_mask:
        return True
    is_called_image = _IMAGE_WORD.search(str(images)) and not _IMAGE_WORD.search(str(masks))
    return flatness(mask) >= FLAT and (bool(is_called_image) or flatness(image) < flatness(mask))


def _flatness(file: File) -> float:
    """Returns the fraction of pixels that equal their neighbour, or 1 if there are few colours."""
    try:
        with as_unreadable(), Image.open(file.path, formats=formats()) as image:
            check_size(image)
            image.draft(None, (256, 256))
            rows = np.atleast_3d(np.asarray(image))[:: max(image.height // 64, 1)]
            is_jpeg = image.format == "JPEG"
    except UnreadableImage:
        return 0.0
    if is_jpeg:  # Its noise is rounded away, but only from black and from white.
        rows = np.where(rows < 16, 0, np.where(rows > 239, 255, rows))
    colours = rows.astype(float) @ 256.0 ** np.arange(rows.shape[2])
    if len(np.unique(colours)) <= FEW_COLOURS:
        return 1.0
    return float(np.mean(colours[:, 1:] == colours[:, :-1]))


# Guessing patterns from the files' names.


def _guesses(files: Sequence[File]) -> Iterator[_Guess]:
    by_core = collections.defaultdict(list)
    for file in files:
        for name in _names(file):
            by_core[name.core].append(name)

    kinds = {(file.folders, file.extension): file for file in files}
    sample = [*_spread(files, SAMPLED_FILES), *_spread(list(kinds.values()), SAMPLED_FILES)]
    for file in dict.fromkeys(sample):
        for one, other in _namesakes(file, by_core):
            yield from _guesses_from(one, other)
            yield from _guesses_from(other, one)


def _names(file: File) -> Iterator[_Name]:
    """Yields each way to take a prefix such as `mask_`, and a few last words, off a stem."""
    found = _PREFIX.match(file.stem)
    for prefix in ("", found[0]) if found else ("",):
        rest = file.stem.removeprefix(prefix)
        starts = [word.start() for word in _WORD_START.finditer(rest)][-MAX_SUFFIX_WORDS:]
        for end in (*starts, len(rest)):
            yield _Name(file, prefix, rest[:end], rest[end:])


def _namesakes(file: File, by_core: dict[str, list[_Name]]) -> list[tuple[_Name, _Name]]:
    """Returns the files whose names are most like this one's: a few of each kind."""
    pairs = [(own, x) for own in _names(file) for x in by_core[own.core] if x.file != file]

    def distance(pair: tuple[_Name, _Name]) -> tuple[int, int]:
        own, other = pair
        return -len(own.core), sum(map(len, _differing_folders(own.file, other.file)))

    nearest: dict[File, tuple[_Name, _Name]] = {}
    for own, other in sorted(pairs, key=distance):
        nearest.setdefault(other.file, (own, other))
    by_kind = collections.defaultdict(list)
    for own, other in nearest.values():
        depth = _shared_start(file.folders, other.file.folders)
        kind = depth, other.prefix, re.sub(r"\d", "", other.suffix), other.file.extension
        by_kind[kind].append((own, other))
    return [pair for kind in list(by_kind.values())[:12] for pair in kind[:5]]


def _guesses_from(image: _Name, mask: _Name) -> Iterator[_Guess]:
    """Yields the patterns that tell two files apart, with and without what may vary in a set."""
    if image.file.extension == ".json":
        return
    image_folders, mask_folders = _differing_folders(image.file, mask.file)
    mask_extensions = [".json"] if mask.file.extension == ".json" else ["", mask.file.extension]
    choices = itertools.product((1, None), ("", image.file.extension), mask_extensions)
    for depth, image_extension, mask_extension in choices:
        images = Pattern(image_folders[:depth], image.prefix, image.suffix, image_extension)
        masks = Pattern(mask_folders[:depth], mask.prefix, mask.suffix, mask_extension)
        is_same_place = images == dataclasses.replace(masks, extension=image_extension)
        if not (is_same_place and mask_extension in ("", image.file.extension)):
            yield _Guess(images, masks, image.file, mask.file)


def _complexity(guess: _Guess) -> tuple[int, int]:
    image_parts, image_has_extension = guess.images.detail
    mask_parts, mask_has_extension = guess.masks.detail
    return image_parts + mask_parts, image_has_extension + mask_has_extension


def _differing_folders(one: File, other: File) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns both files' folders, without those that they share at the start and at the end."""
    start = _shared_start(one.folders, other.folders)
    first = one.folders[start:]
    second = other.folders[start:]
    end = _shared_start(first[::-1], second[::-1])
    return first[: len(first) - end], second[: len(second) - end]


def _shared_start(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    """Counts the folders that two paths begin with alike."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((depth for depth, (x, y) in pairs if x != y), min(len(one), len(other)))


def _spread(items: Sequence[T], count: int) -> list[T]:
    return list(items[:: max(-(-len(items) // count), 1)])
