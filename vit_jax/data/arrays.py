"""A NumPy array as an RGB image."""

import numpy as np
from PIL import Image

from vit_jax.data.rgb import opaque
from vit_jax.messages import UnreadableImage

_RGB_CHANNELS = (1, 3, 4)
_LAYOUT = (
    "for RGB, an array must be [rows, columns] or [rows, columns, channels], with 1, 3 or 4 "
    "channels: integers from 0 to 255, or floats from 0 to 1"
)


def array_to_rgb(array: np.ndarray, bit_depth: int) -> Image.Image:
    """Checks that an array is an image with its channels last, and scales it to 8 bits."""
    if array.ndim == 3 and array.shape[0] in _RGB_CHANNELS and array.shape[2] not in _RGB_CHANNELS:
        raise UnreadableImage(
            f"an array of shape {array.shape} looks channels-first. Move the channels last, with "
            f"np.moveaxis(array, -3, -1): {_LAYOUT}"
        )
    if not array.size or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise UnreadableImage(f"an array of shape {array.shape} is not an image: {_LAYOUT}")
    if array.dtype != np.uint8:
        white = 255 if np.issubdtype(array.dtype, np.integer) else 1
        if array.dtype == np.uint16 and bit_depth:
            white = 2**bit_depth - 1
        if not 0 <= array.min() <= array.max() <= white:
            is_deep = array.dtype == np.uint16
            fix = (
                "For uint16, pass bit_depth= to load"
                if is_deep
                else "Leave normalising to the model"
            )
            raise UnreadableImage(
                f"this {array.dtype} array has values from {array.min()} to {array.max()}: "
                f"{_LAYOUT}. {fix}"
            )
        array = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    if array.shape[2:] == (1,):
        array = array[..., 0]
    return opaque(Image.fromarray(array))
