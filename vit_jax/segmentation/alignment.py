"""Finds what a mask must take from its image: an EXIF orientation, and any missing pixels.

A photograph may be stored on its side or upside down, with a tag that tells viewers to turn it.
Some labelling tools obey the tag and others do not, and a mask does not say which kind made it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from vit_jax.cache import cached_rows, digest, file_stamp
from vit_jax.data.decoding import DecodeOptions, as_unreadable, formats, hash_of, read_image
from vit_jax.data.rgb import orientation_of
from vit_jax.data.threads import on_all_cores
from vit_jax.data.tiff import missing_pixels
from vit_jax.messages import InputError, UnreadableImage, say_once
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.segmentation.masks import read_mask, turned

SIDE = 256  # An image and its mask are compared at no more than this size.
CLEAR_LEAN = 0.1  # With this lean, one way has edges about a fifth stronger than the other.


def aligned(labels: Sequence[MaskLabel]) -> list[MaskLabel]:
    """Sets each label's `orientation`, and keeps its `image` only if that has missing pixels."""
    facts = _cached(_image_facts, labels).reshape(-1, 2).tolist()
    result = [
        dataclasses.replace(label, image=label.image if has_missing else "")
        for label, (_, has_missing) in zip(labels, facts, strict=True)
    ]
    tagged = {
        row: dataclasses.replace(labels[row], orientation=orientation)
        for row, (orientation, _) in enumerate(facts)
        if orientation != 1 and not _is_from_labelme(labels[row])
    }
    if tagged:
        for row, must_turn in zip(tagged, _must_turn(list(tagged.values())), strict=True):
            if must_turn:
                result[row] = dataclasses.replace(result[row], orientation=tagged[row].orientation)
    return result


def _is_from_labelme(label: MaskLabel) -> bool:
    """Says whether labelme drew the mask. That tool always shows a photograph upright."""
    return label.is_polygons and not label.key


def _must_turn(labels: list[MaskLabel]) -> np.ndarray:
    """Says which masks fit the stored pixels. One tool made them all, so they decide together."""
    leans = _cached(_lean, labels)
    is_settled_by_size = np.abs(leans) == 1
    is_open = ~np.isnan(leans) & ~is_settled_by_size
    lean = np.nanmean(leans) if is_open.any() else 0.0
    if is_open.any() and abs(lean) < CLEAR_LEAN:
        label = labels[int(is_open.argmax())]
        raise InputError(
            f"{label.image} has the EXIF orientation {label.orientation}, which rotates it, and "
            f"its mask {label} has none. Their edges do not show which way the mask was drawn. If "
            "the mask fits the photograph as a viewer shows it, save the photographs rotated that "
            "way, with no tag. If the mask fits the pixels as they are stored, only remove the tag."
        )
    must_turn = (leans == 1) | (is_open & (lean > 0))
    if must_turn.any():
        say_once(
            f"Rotating {must_turn.sum():,} mask(s) by the EXIF orientation of their photographs, "
            "since they fit the pixels as those are stored."
        )
    return must_turn


def _lean(label: MaskLabel) -> float:
    """Returns from 1 if the mask must be turned to -1 if it must not, or NaN if that is all one."""
    mask = read_mask(MaskLabel(label.files, label.key))
    plain = mask.values
    other = turned(plain, label.orientation)
    if mask.is_tagged or np.array_equal(plain, other):
        return np.nan
    try:
        image = read_image(label.open_image(), DecodeOptions(side=SIDE))
    except UnreadableImage:
        return np.nan  # The image is reported when all of them are read.
    if plain.shape != other.shape:
        fits_turned = (other.shape[1] > other.shape[0]) == (image.width > image.height)
        return 1.0 if fits_turned else -1.0

    image.thumbnail((SIDE, SIDE))
    slopes = np.gradient(np.asarray(image, np.float32), axis=(0, 1))
    edges = np.hypot(*slopes).mean(axis=-1) + 1  # The 1 keeps a lean between -1 and 1.

    def strength_along_borders(values: np.ndarray) -> float:
        values = values // 128 if mask.is_lossy else values
        small = Image.fromarray(values).resize(image.size, Image.Resampling.NEAREST)
        is_border = np.any(np.gradient(np.asarray(small, float)), axis=0)
        return float(edges[is_border].mean()) if is_border.any() else 1.0

    if_turned = strength_along_borders(other)
    if_plain = strength_along_borders(plain)
    return (if_turned - if_plain) / (if_turned + if_plain)


def _image_facts(label: MaskLabel) -> tuple[int, int]:
    """Returns the image's EXIF orientation, and whether it has missing pixels."""
    orientation = 1
    has_missing = False
    # An image that cannot be read is reported when all of them are read.
    with contextlib.suppress(UnreadableImage), as_unreadable(), label.open_image() as stream:
        has_missing = missing_pixels(stream) is not None
        image = Image.open(stream, formats=formats())
        if image.format != "TIFF" or image.mode == "RGB":  # A TIFF's bands are never turned.
            orientation = orientation_of(image)
    return orientation if 1 <= orientation <= 8 else 1, has_missing


def _cached(function: Callable[[MaskLabel], object], labels: Sequence[MaskLabel]) -> np.ndarray:
    """Calls a function for each label whose files have changed since it was last called."""
    stamps = [(x, file_stamp(x.image), *map(file_stamp, x.files)) for x in labels]
    ids = np.array([hash_of(repr(stamp).encode()) for stamp in stamps], np.uint64)

    def compute(rows: np.ndarray) -> np.ndarray:
        return np.array(list(on_all_cores(function, [labels[row] for row in rows])))

    return cached_rows(digest(function.__name__, file_stamp(__file__)), ids, compute)
