"""Pairs images with masks by two patterns, such as `images/*.jpg` and `masks/*_mask.png`.

The `*` stands for the stem that an image shares with its mask. A pattern's folders may lie at any
depth, so folders for splits, classes or cities may come before them and after them.
"""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

from vit_jax.data.decoding import EXTENSIONS
from vit_jax.data.examples import UNSPLIT
from vit_jax.segmentation.splits import File, split_and_rest


class Match(NamedTuple):
    file: File
    folders: tuple[str, ...]  # The file's folders, without those of the pattern.
    stem: str  # What the `*` stands for.


@dataclasses.dataclass(frozen=True)
class Pattern:
    folders: tuple[str, ...] = ()
    prefix: str = ""
    suffix: str = ""
    extension: str = ""  # Empty for any image's extension.

    @classmethod
    def parse(cls, text: str) -> Self:
        *folders, name = text.replace("\\", "/").removesuffix(".*").split("/")
        stem, extension = os.path.splitext(name)
        if extension.lower() not in (*EXTENSIONS, ".json"):
            stem = name
            extension = ""
        prefix, _, suffix = stem.partition("*")
        rests = [split_and_rest(folder)[1] for folder in folders]
        kept = tuple(rest for rest in rests if rest not in ("", ".", "*"))
        return cls(kept, prefix, suffix, extension.lower())

    def __str__(self) -> str:
        return "/".join([*self.folders, f"{self.prefix}*{self.suffix}{self.extension}"])

    @property
    def detail(self) -> tuple[int, bool]:
        """How much the pattern asks. A file that fits two patterns belongs to the more detailed."""
        return len(self.folders) + bool(self.prefix) + bool(self.suffix), bool(self.extension)

    def match(self, file: File) -> Match | None:
        if file.extension not in ((self.extension,) if self.extension else EXTENSIONS):
            return None
        with_split_word = os.path.splitext(os.path.basename(file.path))[0]
        stem = self._stem_in(file.stem)
        if stem is None:
            stem = self._stem_in(with_split_word)
        if stem is None:
            return None
        for start in range(len(file.folders) + 1):
            end = start + len(self.folders)
            if file.folders[start:end] == self.folders:
                return Match(file, file.folders[:start] + file.folders[end:], stem)
        return None

    def _stem_in(self, name: str) -> str | None:
        rest = name.removeprefix(self.prefix)
        fits = name.startswith(self.prefix) and rest.endswith(self.suffix)
        return rest.removesuffix(self.suffix) if fits else None


@dataclasses.dataclass(frozen=True)
class Reading:
    """One way to read a folder: two patterns, and the pairs that they give."""

    images: Pattern
    masks: Pattern
    pairs: dict[File, list[File]]  # Each image that has a mask, with its masks.
    bare_images: list[File]  # The images that have no mask.
    spare_masks: list[File]  # The masks that have no image.
    twins: list[tuple[File, File]]  # Two images, or two masks, with the same stem.

    @classmethod
    def of(cls, images: Pattern, masks: Pattern, files: Sequence[File]) -> Self:
        image_matches = {x.file: x for x in map(images.match, files) if x}
        mask_matches = {x.file: x for x in map(masks.match, files) if x}
        for file in image_matches.keys() & mask_matches.keys():
            del (mask_matches if images.detail > masks.detail else image_matches)[file]

        key = _best_key(list(image_matches.values()), list(mask_matches.values()))
        images_by_key = _grouped(list(image_matches.values()), key)
        masks_by_key = _grouped(list(mask_matches.values()), key)
        shared = [each for each in images_by_key if each in masks_by_key]
        pairs = {images_by_key[each][0]: masks_by_key[each][:1] for each in shared}
        groups = [by_key[each] for each in shared for by_key in (images_by_key, masks_by_key)]
        twins = [(group[0], group[1]) for group in groups if len(group) > 1]
        if masks.suffix:
            pairs = _with_further_masks(pairs, files)

        used = {mask for each in pairs.values() for mask in each}
        bare = [file for file in image_matches if file not in pairs and file not in used]
        spare = [file for file in mask_matches if file not in used]
        return cls(images, masks, pairs, bare, spare, twins)

    @functools.cached_property
    def files(self) -> set[File]:
        """Every file that is in a pair, or that has the stem of one."""
        return {*self.pairs, *self.mask_files, *(second for _, second in self.twins)}

    @functools.cached_property
    def mask_files(self) -> set[File]:
        return {mask for masks in self.pairs.values() for mask in masks}

    def patterns(self) -> tuple[str, str]:
        """Returns the two patterns as text, each with its files' extension if they share one."""

        def text(pattern: Pattern, files: set[File]) -> str:
            extensions = {file.extension for file in files}
            extension = extensions.pop() if len(extensions) == 1 else pattern.extension
            return str(dataclasses.replace(pattern, extension=extension))

        return text(self.images, set(self.pairs)), text(self.masks, self.mask_files)


Key = Callable[[Match], Hashable]


def _best_key(images: list[Match], masks: list[Match]) -> Key:
    """Chooses what an image and its mask must share. If the stems are unique, they are enough."""
    keys: list[Key] = [
        lambda match: (match.file.split, match.folders, match.stem),
        lambda match: (match.file.split, match.stem),
    ]
    if any(all(match.file.split == UNSPLIT for match in side) for side in (images, masks)):
        keys.append(lambda match: (match.folders, match.stem))
        keys.append(lambda match: match.stem)

    def count_pairs(key: Key) -> int:
        image_keys = set(map(key, images))
        mask_keys = set(map(key, masks))
        is_unique = len(image_keys) == len(images) and len(mask_keys) == len(masks)
        return len(image_keys & mask_keys) if is_unique or key is keys[0] else 0

    return max(keys, key=count_pairs)


def _grouped(matches: list[Match], key: Key) -> dict[Hashable, list[File]]:
    groups = collections.defaultdict(list)
    for match in matches:
        groups[key(match)].append(match.file)
    return groups


def _with_further_masks(
    pairs: dict[File, list[File]], files: Sequence[File]
) -> dict[File, list[File]]:
    """Adds `7_mask_1.png` to `7_mask.png`. If most images have one, those are another set."""
    further = collections.defaultdict(list)  # By the path of the first mask.
    for file in files:
        further[re.sub(r"[-_ ]\d+(?=\.\w+$)", "", file.path)].append(file)
    joined = {
        image: [mask, *(file for file in further[mask.path] if file != mask)]
        for image, (mask,) in pairs.items()
    }
    with_several = sum(len(masks) > 1 for masks in joined.values())
    return joined if 2 * with_several <= len(pairs) else pairs
