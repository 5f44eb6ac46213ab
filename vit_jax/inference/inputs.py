"""What `predict` and `embed` accept, turned into images."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.decoding import (
    MAX_CAMERA_BITS,
    DecodeOptions,
    UnreadableImage,
    read_image,
    to_rgb,
)
from vit_jax.data.loader import on_all_cores
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, say_once

_CHANNELS = (1, 3, 4)
_LAYOUT = (
    "An array must be [rows, columns] or [rows, columns, channels], or a batch [images, rows, "
    "columns, channels], with 1, 3 or 4 channels: integers from 0 to 255, or floats from 0 to 1."
)


@dataclasses.dataclass(frozen=True)
class FittedImages:
    """Images at a model's size. They are read when asked for, so any number fits in memory."""

    images: list[Any]
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = [self.images[row] for row in rows]
        each = on_all_cores if isinstance(images[0], str | os.PathLike) else map
        return np.stack(list(each(lambda image: fitted(image, self.preprocessing), images)))


def as_batch(images: Any) -> tuple[list[Any], bool]:
    """The images as a list, and whether the caller gave a single one."""
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images], True
    if hasattr(images, "shape"):
        array = np.asarray(images)
        return (list(array), False) if array.ndim == 4 else ([array], True)
    if isinstance(images, Iterable) and not isinstance(images, bytes):
        return list(images), False
    return [images], True


def fitted(image: Any, preprocessing: Preprocessing) -> np.ndarray:
    """One image as pixels of the model's size."""
    return fitted_image(_as_image(image, DecodeOptions(**preprocessing.reading)), preprocessing)


def fitted_file(path: str, preprocessing: Preprocessing) -> np.ndarray:
    return fitted_image(read_image(path, DecodeOptions(**preprocessing.reading)), preprocessing)


def fitted_image(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    if image.info.get("used_bits", 16) <= MAX_CAMERA_BITS and not preprocessing.bit_depth:
        say_once(
            "Warning: some 16-bit images use under a quarter of their range, and are read as dark, "
            "as a viewer shows them. A model that is trained on such images learns their depth."
        )
    return preprocessing.fit(image)


def _as_image(image: Any, reading: DecodeOptions) -> Image.Image:
    try:
        if isinstance(image, str | os.PathLike):
            return read_image(os.path.expanduser(image), reading)
        if isinstance(image, Image.Image):
            return to_rgb(image, reading)
    except UnreadableImage as error:
        raise InputError(f"Cannot read {image}: {error}.") from error
    if not hasattr(image, "shape"):
        raise InputError(f"An image is a path, a Pillow image or an array, not {type(image)}.")
    return to_rgb(Image.fromarray(_as_bytes(np.asarray(image))))


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[0] in _CHANNELS:
        raise InputError(
            f"An array of shape {array.shape} looks channels-first. Move the channels last, with "
            f"np.moveaxis(array, -3, -1). {_LAYOUT}"
        )
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise InputError(f"An array of shape {array.shape} is not an image. {_LAYOUT}")
    white = 255 if np.issubdtype(array.dtype, np.integer) else 1
    if not 0 <= array.min() <= array.max() <= white:
        raise InputError(
            f"This {array.dtype} array has values from {array.min()} to {array.max()}. {_LAYOUT} "
            "Leave normalising to the model."
        )
    pixels = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
