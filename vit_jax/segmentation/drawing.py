"""Draws masks: a colour for each class, alone or over the image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage
from vit_jax.segmentation.masks import COLOUR
from vit_jax.segmentation.task import Segmentation


def class_colours(task: Segmentation) -> np.ndarray:
    """Returns [classes, 3]: the colours of the user's own masks, or else some far apart."""
    own = {number: colour for number, (_, colour) in enumerate(task.legend) if colour}
    if not own:
        own = {task.indices[value]: colour for value, colour in task.palette.items()}

    def colour_of(number: int) -> Sequence[float]:
        if number in own:
            return list((own[number] ^ COLOUR).to_bytes(3))
        hue = (0.58 + 0.382 * number) % 1  # Steps of the golden angle keep hues apart.
        saturation = 0.85 - 0.3 * (number % 3 == 2)
        brightness = 255 - 70 * (number % 2)
        return colorsys.hsv_to_rgb(hue, saturation, brightness)

    return np.array([colour_of(number) for number in range(len(task.names))], np.uint8)


def mask_image(mask: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Returns a palette image whose pixels are class indices. IGNORED becomes 255, and black."""
    image = Image.fromarray(mask.astype(np.uint8, copy=False))
    image.putpalette(np.pad(colours, ((0, 256 - len(colours)), (0, 0))).tobytes())
    return image


def overlay(image: AnyImage, mask: np.ndarray, colours: np.ndarray) -> Image.Image:
    return Image.blend(image.convert("RGB"), mask_image(mask, colours).convert("RGB"), 0.5)
