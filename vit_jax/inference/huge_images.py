"""Shrinks a huge PNG or BMP as it is read, since a classifier needs few of its pixels.

Each step from a file's pixels to upright, opaque sRGB makes a copy, and at 120 megapixels a copy is
half a gigabyte. So the image is shrunk first, a strip at a time, as a JPEG is by its decoder.
"""

import contextlib
import io
import math
import os
from typing import Any

from PIL import Image

from vit_jax.data.decoding import DecodeOptions
from vit_jax.data.rgb import MAX_PIXELS, is_deep

HUGE_PIXELS = 2**24
SPARE_DETAIL = 4  # This many times the wanted side is kept, for the model's own resizing.
STRIP_PIXELS = 2**20


def shrunk_if_huge(image: Any, reading: DecodeOptions) -> Any:
    """Returns a smaller Pillow image for a path or a file's bytes, or else `image` as it is."""
    if reading.channels or not isinstance(image, str | os.PathLike | bytes):
        return image
    file = io.BytesIO(image) if isinstance(image, bytes) else os.path.expanduser(image)
    # A file that cannot be read is left to the decoder, which names the cause.
    with contextlib.suppress(Exception), Image.open(file, formats=["PNG", "BMP"]) as opened:
        if HUGE_PIXELS < opened.width * opened.height <= MAX_PIXELS and not is_deep(opened):
            most = min(opened.size) // (SPARE_DETAIL * reading.side)
            enough = math.ceil(math.sqrt(4 * opened.width * opened.height / HUGE_PIXELS))
            if (factor := min(most, enough)) > 1:
                return _shrunk(opened, factor)
    return image


def _shrunk(image: Image.Image, factor: int) -> Image.Image:
    """Averages blocks of `factor` pixels a side, and keeps the orientation and colour profile."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    width, height = image.size
    shrunk = Image.new(mode, (math.ceil(width / factor), math.ceil(height / factor)))
    rows = factor * math.ceil(STRIP_PIXELS / (factor * width))
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height))).convert(mode)
        shrunk.paste(strip.reduce(factor), (0, top // factor))
    shrunk.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return shrunk
