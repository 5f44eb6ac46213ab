"""Images with masks: `SPLIT/images/` beside `SPLIT/masks/`, whose files have the same stems."""

import os
import re
import unicodedata
from pathlib import Path

from vit_jax.data.examples import UNSPLIT, Source
from vit_jax.data.joining import source_of_files
from vit_jax.datasets.sources.folder import find_images, is_folder, visible
from vit_jax.datasets.sources.names import require_one_set_each, splits_among
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.messages import InputError, listed, say_once

_IMAGES = "(?i)images?|imgs?"
_MASKS = "(?i)masks?|labels|annotations"


def open_segmented(root: Path, kind: str, options: TableOptions) -> Source:
    """Pairs images with masks. The splits may also lie within the two folders, or be absent."""
    folders = [(split, *pair) for split, x in _splits_in(root) if (pair := _pair_in(x))]
    if not folders and (pair := _pair_in(root)):
        images, masks = pair
        inner = [(split, x, masks / x.name) for split, x in _splits_in(images)]
        folders = inner or [(UNSPLIT, images, masks)]
    splits: dict[str, list[tuple[str, str]]] = {}
    for split, images, masks in folders:
        splits.setdefault(split, []).extend(_matched(images, masks))
    if not any(splits.values()):
        raise InputError(
            f"{root} has no images with masks. Lay it out as train/images/NAME.jpg beside "
            "train/masks/NAME.png, or give a table with the columns path and mask."
        )
    if bare := [x for _, x in _splits_in(root) if not _pair_in(x)]:
        say_once(f"Warning: leaving out these, which lack images/ or masks/:{listed(bare)}")
    return source_of_files(splits, dense=True)


def _splits_in(folder: Path) -> list[tuple[str, Path]]:
    names = [entry.name for entry in visible(folder) if is_folder(entry)]
    splits = splits_among(names)
    require_one_set_each(folder, splits)
    return [(split, folder / name) for name, split in splits.items()]


def _pair_in(folder: Path) -> tuple[Path, Path] | None:
    names = [entry.name for entry in visible(folder) if is_folder(entry)]
    images = [name for name in names if re.fullmatch(_IMAGES, name)]
    masks = [name for name in names if re.fullmatch(_MASKS, name)]
    masks = [x for x in masks if x.lower().startswith("mask")] or masks
    return (folder / images[0], folder / masks[0]) if len(images) == len(masks) == 1 else None


def _matched(image_folder: Path, mask_folder: Path) -> list[tuple[str, str]]:
    images = _by_stem(image_folder)
    masks = _by_stem(mask_folder)
    if missing := [path for stem, path in images.items() if stem not in masks]:
        raise InputError(
            f"These images have no mask of the same name in {mask_folder}:{listed(missing, 10)}\n"
            "Add their masks, or remove them."
        )
    if spare := [path for stem, path in masks.items() if stem not in images]:
        say_once(f"Warning: leaving out these masks, which have no image:{listed(spare, 5)}")
    return [(path, masks[stem]) for stem, path in images.items()]


def _by_stem(folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in find_images(folder):
        stem = unicodedata.normalize("NFC", os.path.splitext(os.path.relpath(path, folder))[0])
        if found.setdefault(stem, path) != path:
            raise InputError(f"{found[stem]} and {path} have the same stem. Remove one of them.")
    return found
