"""Draws masks: a colour for each class, alone or over the image."""

import itertools

import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage
from vit_jax.segmentation.legend import COLOUR
from vit_jax.segmentation.masks import IGNORED
from vit_jax.segmentation.task import Segmentation

FIRST_COLOUR = (36, 109, 219)  # A calm blue, since the first class is often the background.
# Oklab (Björn Ottosson, 2020) is a colour space in which distances are as people see them. These
# matrices lead from linear sRGB to the eye's cones, and from the cones' cube roots to Oklab.
_TO_CONES = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
_TO_OKLAB = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]


def class_colours(task: Segmentation) -> np.ndarray:
    """Returns [classes, 3]: the colours of the user's own masks, or else some far apart.

    Each new colour is the one that is farthest from all those before it, and from the black of
    "no label" (Glasbey et al. 2007).
    """
    colours = _own_colours(task) or {0: FIRST_COLOUR}
    candidates = np.array(list(itertools.product(np.linspace(0, 255, 8).round(), repeat=3)))
    # A colour must show over a photograph and on a white page, so none is very dark or very pale.
    lightness = _in_oklab(candidates)[:, 0]
    candidates = candidates[(lightness > 0.4) & (lightness < 0.92)]
    points = _in_oklab(candidates)
    taken = _in_oklab(np.array([(0, 0, 0), *colours.values()]))
    distances = np.linalg.norm(points[:, None] - taken[None], axis=-1).min(axis=1)
    for index in range(len(task.names)):
        if index not in colours:
            farthest = distances.argmax()
            colours[index] = tuple(candidates[farthest])
            distances = np.minimum(distances, np.linalg.norm(points - points[farthest], axis=-1))
    return np.array([colours[index] for index in range(len(task.names))], np.uint8)


def _own_colours(task: Segmentation) -> dict[int, tuple[int, ...]]:
    """Returns the colours that the list of classes or the palette gives, each only once."""
    pairs = [(task.names.index(name), x) for name, x in task.legend if x and x >= COLOUR]
    pairs = pairs or [(task.indices[value], colour) for value, colour in task.palette.items()]
    colours: dict[int, tuple[int, ...]] = {}
    for index, colour in pairs:
        levels = tuple((colour ^ COLOUR).to_bytes(3))
        if index != IGNORED and levels not in colours.values():
            colours.setdefault(index, levels)
    return colours


def _in_oklab(colours: np.ndarray) -> np.ndarray:
    linear = (colours / 255) ** 2.2
    return np.cbrt(linear @ np.transpose(_TO_CONES)) @ np.transpose(_TO_OKLAB)


def mask_image(mask: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Returns a palette image whose pixels are class indices. IGNORED becomes 255, and black."""
    image = Image.fromarray(mask.astype(np.uint8, copy=False))
    image.putpalette(np.pad(colours, ((0, 256 - len(colours)), (0, 0))).tobytes())
    return image


def overlay(image: AnyImage, mask: np.ndarray, colours: np.ndarray) -> Image.Image:
    return Image.blend(image.convert("RGB"), mask_image(mask, colours).convert("RGB"), 0.5)
