"""The one way from a picture file to RGB pixels, for training and inference alike."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vit_jax.messages import InputError

MAX_PIXELS = 120_000_000  # Above the largest phone cameras' usual output; 360 MB when decoded.
BACKGROUND = "white"  # What shows through transparency, as in a browser.

_HEIC = (".heic", ".heif")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", *_HEIC),
)
# Pillow picks a decoder by content, and some of the others start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF", "HEIF")


class UnreadablePicture(InputError):
    """Its message is the cause alone. Whoever catches it knows the picture's name."""


def read_picture(file: str | Path | BinaryIO) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB. Of an animation, the first frame."""
    try:
        # Given a path, Pillow maps some TIFFs into memory, and then misreads the rotated ones.
        with (
            open(file, "rb") if isinstance(file, str | Path) else file as stream,
            warnings.catch_warnings(action="ignore"),
            Image.open(stream, formats=_formats()) as image,
        ):
            return to_rgb(image)
    except UnreadablePicture:
        raise
    except Image.DecompressionBombError:
        raise UnreadablePicture(_TOO_LARGE) from None
    except UnidentifiedImageError:
        if str(file).lower().endswith(_HEIC) and "HEIF" not in _formats():
            raise UnreadablePicture("HEIC needs an extra: pip install pillow-heif") from None
        raise UnreadablePicture("not a picture in a known format") from None
    except Exception as error:  # Decoders raise nearly every kind of error on a damaged file.
        raise UnreadablePicture(getattr(error, "strerror", None) or f"damaged ({error})") from error


_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels; scale it down"


def to_rgb(image: Image.Image) -> Image.Image:
    """Unlike `convert("RGB")`, this honours orientation, transparency and 16-bit ranges."""
    if image.width * image.height > MAX_PIXELS:  # Known from the header, before any decoding.
        raise UnreadablePicture(_TOO_LARGE)
    if image.mode == "I" and image.format != "PPM" and 0 < np.asarray(image).max() <= 255:
        raise UnreadablePicture(
            "its 32-bit values do not say what white is; save it in 8 or 16 bits"
        )
    image = _upright(image)
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise UnreadablePicture(
                f"its values are not from 0 to {white}; save it in 8 or 16 bits"
            )
        grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """A turned copy without EXIF. Pillow would write the tags back, and fail on a mistyped one."""
    bare, tag = image.copy(), ExifTags.Base.Orientation
    bare.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
    with contextlib.suppress(Exception):  # As in a viewer, unreadable EXIF turns nothing.
        bare.getexif()[tag] = int(image.getexif().get(tag, 1))
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


@functools.cache
def _formats() -> list[str]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without what operating systems and archivers leave there."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    except OSError as error:
        raise InputError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def is_picture(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(EXTENSIONS) and not entry.is_dir()


def find_pictures(
    folder: str | Path, parents: tuple[str, ...] = (), unlisted: dict[str, str] | None = None
) -> Iterator[str]:
    """Every picture at any depth. Links are followed, except back up to a folder being read.

    A folder that cannot be listed is an error or, if given `unlisted`, goes there with the cause.
    """
    real = os.path.realpath(folder)
    try:
        entries = [] if real in parents else visible(folder)
    except InputError as error:
        if unlisted is None:
            raise
        entries, unlisted[str(folder)] = [], str(error).rstrip(".")
    for entry in entries:
        if is_picture(entry):
            yield entry.path
        elif entry.is_dir():
            yield from find_pictures(entry.path, (*parents, real), unlisted)
