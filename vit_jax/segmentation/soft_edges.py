"""Black and white masks whose edges have turned grey, through resizing or through JPEG.

Such a mask has two classes, and is cut at the middle. Its greys differ from those that stand for
classes in one way: they lie only along edges, and fill no region.
"""

from collections.abc import Collection, Iterable

import numpy as np
from scipy import ndimage

from vit_jax.segmentation.masks import IGNORED, Mask

WHITE = 255
MIDDLE = 128
NEARLY = 32  # A level that is within this of black or of white may be that colour with noise.
JPEG_NOISE = 8
MIN_REGION = 50  # In pixels.


def may_be_soft(levels: Collection[int], is_lossy: bool) -> bool:
    """Says whether masks with these values need a closer look. Three levels are three classes."""
    return max(levels, default=0) <= WHITE and (
        is_lossy or (len(levels) > 3 and max(levels) > WHITE - NEARLY)
    )


def are_soft(masks: Iterable[Mask]) -> bool:
    """Says whether these masks are black and white, but for their edges and for noise."""
    pixels = np.zeros(WHITE + 1, int)
    on_slopes = 0  # Grey pixels that have both a darker and a lighter neighbour.
    is_lossy = False
    for mask in masks:
        if mask.palette is not None or has_grey_region(mask):
            return False
        values = mask.values.clip(0)
        darkest, lightest = _around(values)
        is_grey = (values >= NEARLY) & (values <= WHITE - NEARLY)
        on_slopes += int(np.count_nonzero(is_grey & (darkest < values) & (values < lightest)))
        pixels += np.bincount(values.ravel(), minlength=WHITE + 1)
        is_lossy |= mask.is_lossy
    greys = pixels[NEARLY:-NEARLY].sum()
    has_noise = is_lossy or np.count_nonzero(pixels[-NEARLY:]) > 3
    return bool(3 * greys < pixels.sum() and (has_noise or 2 * on_slopes > greys))


def has_grey_region(mask: Mask) -> bool:
    """Says whether some level other than black and white fills a region, as a class does."""
    values = mask.values.clip(0)
    if values.max() > WHITE or (values.max() == 1 and not mask.is_lossy):
        return True
    darkest, lightest = _around(values)
    is_inside = lightest - darkest <= (JPEG_NOISE if mask.is_lossy else 0)
    pixels = np.bincount(values.ravel(), minlength=WHITE + 1)
    inside = np.bincount(values[is_inside], minlength=WHITE + 1)
    is_region = (inside >= MIN_REGION) & (2 * inside > pixels)
    return bool(is_region[NEARLY if mask.is_lossy else 1 : -NEARLY].any())


def cut_at_the_middle(values: np.ndarray) -> np.ndarray:
    return np.where(values == IGNORED, IGNORED, np.where(values >= MIDDLE, WHITE, 0))


def _around(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and the highest value in the 3x3 pixels around each pixel."""
    return ndimage.minimum_filter(values, 3), ndimage.maximum_filter(values, 3)
