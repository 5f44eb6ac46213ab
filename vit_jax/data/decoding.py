"""Decodes an image to pixels, in the same way for training and for inference.

The readers of JPEGs, TIFFs, arrays and other channels than RGB are imported on first use.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import PIL
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from vit_jax.cache import digest
from vit_jax.data.rgb import MAX_PIXELS, TOO_LARGE, to_rgb, upright  # noqa: F401
from vit_jax.messages import UnreadableImage

if TYPE_CHECKING:
    from vit_jax.data.bands import AnyImage

# Pillow warns of what is handled below. `catch_warnings` around each call is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Editors leave megabytes of history in a PNG, and Pillow's default limit is one.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**26)

_HEIC = (".heic", ".heif")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", *_HEIC),
)
# Pillow picks a decoder by content, and some of the others start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF", "HEIF")

# The first bytes of a file.
_NPY = b"\x93NUMPY"
_JPEG = b"\xff\xd8\xff"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Part of every cache key for pixels, so that an edit to the code that makes them takes effect.
_READERS = "decoding rgb arrays jpeg tiff bit_depth colour_profiles bands preprocessing resizing"
DECODER = digest(
    PIL.__version__,
    *(Path(__file__).with_name(f"{name}.py").read_bytes() for name in _READERS.split()),
)

# From an image's width and height to the scale at which it is needed, and the last row that is.
Needed = Callable[[tuple[int, int]], tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class DecodeOptions:
    bit_depth: int = 0  # How many bits of a deep image are in use. 0: as its file declares.
    side: int = 0  # How many pixels will be wanted along the shorter side, at most. 0: all.
    first_page: bool = True  # Whether to take a TIFF's first page for all of it, or to refuse it.
    channels: int = 0  # 0 gives 8-bit RGB. Any other number gives `Bands`.
    values: str = ""  # The kind of the values of those `Bands`.
    needed: Needed | None = None  # The part of a JPEG that random crops need.
    check_depth: bool = False  # Whether to refuse a deep image whose depth is unclear.


AS_DECLARED = DecodeOptions()


def decoded(image: Any, reading: DecodeOptions = AS_DECLARED) -> Any:
    """Decodes a path, a file's bytes, a Pillow image or an array."""
    if isinstance(image, str | os.PathLike):
        return read_image(os.path.expanduser(image), reading)
    if isinstance(image, bytes):
        return read_image(io.BytesIO(image), reading)
    if isinstance(image, Image.Image):
        with as_unreadable():  # `fp` is the file, if Pillow has not read the pixels yet.
            return _converted(image, reading, getattr(image, "fp", None))
    if not hasattr(image, "shape"):
        raise UnreadableImage(f"an image is a path, a Pillow image or an array, not {type(image)}")
    if reading.channels:
        from vit_jax.data.bands import Bands

        return Bands.of(np.asarray(image), reading.channels).as_kind(reading.values)
    from vit_jax.data.arrays import array_to_rgb

    return array_to_rgb(np.asarray(image), reading.bit_depth)


def read_image(file: str | Path | BinaryIO, reading: DecodeOptions = AS_DECLARED) -> Any:
    """Decodes a file as a viewer shows it: upright, in 8-bit sRGB, and its first frame."""
    # Given a path, Pillow maps some TIFFs into memory, and then misreads the rotated ones.
    with (
        as_unreadable(str(file)),
        open(file, "rb") if isinstance(file, str | Path) else file as stream,
    ):
        start = stream.read(len(_NPY))
        stream.seek(0)
        if start == _NPY:
            return decoded(np.load(stream), reading)
        if start.startswith(_TIFF):
            from vit_jax.data.tiff import read_tiff

            return read_tiff(stream, reading)
        if start.startswith(_JPEG):
            from vit_jax.data.jpeg import read_jpeg

            return read_jpeg(stream.read(), reading)
        return _converted(Image.open(stream, formats=formats()), reading, stream)


def _converted(image: Image.Image, reading: DecodeOptions, stream: BinaryIO | None) -> "AnyImage":
    if reading.channels:
        from vit_jax.data.bands import to_bands

        return to_bands(image, reading, stream)
    return to_rgb(image, reading, stream)


@functools.cache
def formats() -> list[str]:
    """Returns the names of the formats that Pillow may open."""
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextlib.contextmanager
def as_unreadable(name: str = "") -> Iterator[None]:
    """Turns a decoder's error into an `UnreadableImage` that gives the cause."""
    try:
        yield
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    except UnidentifiedImageError:
        if name.lower().endswith(_HEIC) and "HEIF" not in formats():
            raise UnreadableImage("HEIC needs an extra: pip install pillow-heif") from None
        raise UnreadableImage("not an image in a known format") from None
    except Exception as error:  # Decoders raise nearly every kind of error on a damaged file.
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged ({error})") from error


# Hashes, by which an image is known whatever its name or its file's format.


def hash_of(content: bytes) -> int:
    return int(hashlib.sha256(content).hexdigest()[:16], 16)


def image_hash(image: "AnyImage") -> int:
    """Hashes an image's pixels.

    A large JPEG is always hashed at an eighth of its size, and a TIFF before it is filled in.
    """
    if "to_hash" in image.info:
        image = image.info["to_hash"]()
    return hash_of(image.tobytes())


def quick_hash(image: "AnyImage") -> int:
    """Hashes a JPEG's compressed pixels, which needs no decoding. Others have `image_hash`."""
    return hash_of(image.info["jpeg"]) if "jpeg" in image.info else image_hash(image)


def both_hashes(image: "AnyImage") -> tuple[int, int]:
    """Returns `image_hash` and `quick_hash`, and hashes the pixels only once."""
    hashed = image_hash(image)
    return hashed, quick_hash(image) if "jpeg" in image.info else hashed
