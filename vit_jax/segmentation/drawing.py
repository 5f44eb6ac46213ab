"""Draws masks: a colour for each class, alone or over the image."""

import colorsys

import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage
from vit_jax.segmentation.masks import COLOUR
from vit_jax.segmentation.task import Segmentation


def class_colours(task: Segmentation) -> np.ndarray:
    """[classes, 3]: the colours of the user's own masks, or else some that are far apart."""
    own = {n: colour for n, (_, colour) in enumerate(task.legend) if colour} or {
        task.indices[value]: colour for value, colour in task.palette.items()
    }
    hues = (
        colorsys.hsv_to_rgb((0.58 + 0.382 * n) % 1, 0.85 - 0.3 * (n % 3 == 2), 255 - 70 * (n % 2))
        for n in range(len(task.names))
    )
    return np.array(
        [[*(own[n] ^ COLOUR).to_bytes(3)] if n in own else hue for n, hue in enumerate(hues)],
        np.uint8,
    )


def mask_image(mask: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Its pixels are the indices, and its palette shows them. IGNORED becomes 255, and black."""
    image = Image.fromarray(mask.astype(np.uint8, copy=False))
    image.putpalette(np.pad(colours, ((0, 256 - len(colours)), (0, 0))).tobytes())
    return image


def overlay(image: AnyImage, mask: np.ndarray, colours: np.ndarray) -> Image.Image:
    return Image.blend(image.convert("RGB"), mask_image(mask, colours).convert("RGB"), 0.5)
