"""From an image that Pillow has opened to what a viewer shows: upright, opaque, in 8-bit sRGB."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vit_jax.messages import UnreadableImage

if TYPE_CHECKING:
    from vit_jax.data.decoding import DecodeOptions

MAX_PIXELS = 120_000_000  # Above the largest phone cameras' usual output; 360 MB when decoded.
TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels; scale it down"
BACKGROUND = "white"  # What shows through transparency, as in a browser.


def to_rgb(
    image: Image.Image,
    reading: "DecodeOptions | None" = None,
    stream: BinaryIO | None = None,
    fill: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Image.Image:
    """Unlike `convert("RGB")`, this honours orientation, depth, colour profile and transparency.

    `stream` is the image's file. `fill` replaces a deep image's missing values.
    """
    check_size(image)
    profile = image.info.get("icc_profile")
    info: dict[Any, Any] = {}
    if is_deep(image):
        from vit_jax.data.bit_depth import in_8_bits

        image, info = in_8_bits(image, stream, reading, fill, upright)
    else:
        image = upright(image)
    if profile:
        from vit_jax.data.colour_profiles import in_srgb

        image = in_srgb(image, profile)
    image = opaque(image)
    image.info = info
    return image


def is_deep(image: Any) -> bool:
    """Says whether an image has over 8 bits a sample. For colour, only the raw mode tells."""
    if image.mode.startswith(("I", "F")):
        return True
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF", "PPM"):
        return False
    arguments = tiles[0].args
    raw_mode = arguments[0] if isinstance(arguments, tuple) else arguments
    return ";16" in raw_mode or arguments == ("RGB", 65535)


def upright(image: Image.Image) -> Image.Image:
    """Returns a rotated copy without EXIF. Pillow's own function fails on a mistyped tag."""
    bare = image.copy()
    bare.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
    if (orientation := orientation_of(image)) != 1:
        bare.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(bare, in_place=True)
    return bare


def orientation_of(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # As in a viewer, unreadable EXIF turns nothing.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def check_size(image: Image.Image) -> None:
    """Refuses a huge image from its header, before any decoding."""
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(TOO_LARGE)
