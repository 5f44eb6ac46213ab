"""Decodes an image to pixels, in the same way for training and for inference.

This file reads ordinary images. The files for JPEGs, TIFFs, colour profiles, deep images and other
channels than RGB are imported when an image needs them.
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
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from vit_jax.cache import digest
from vit_jax.messages import UnreadableImage

if TYPE_CHECKING:
    from vit_jax.data.bands import AnyImage, Bands

# Pillow warns of what is handled below. `catch_warnings` around each call is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Editors leave megabytes of history in a PNG, and Pillow's default limit is one.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**26)

MAX_PIXELS = 120_000_000  # Above the largest phone cameras' usual output; 360 MB when decoded.
BACKGROUND = "white"  # What shows through transparency, as in a browser.

_HEIC = (".heic", ".heif")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", *_HEIC),
)
# Pillow picks a decoder by content, and some of the others start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF", "HEIF")
_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels; scale it down"

# The first bytes of a file.
_NPY = b"\x93NUMPY"
_JPEG = b"\xff\xd8\xff"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# Part of every cache key for pixels, so that an edit to the code that makes them takes effect.
_READERS = ("decoding", "jpeg", "tiff", "bit_depth", "colour_profiles", "bands", "preprocessing")
DECODER = digest(
    PIL.__version__, *(Path(__file__).with_name(f"{name}.py").read_bytes() for name in _READERS)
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
        stream = getattr(image, "fp", None)  # Open if Pillow has not read the pixels yet.
        convert = _to_bands if reading.channels else to_rgb
        with as_unreadable():
            return convert(image, reading, stream)
    if not hasattr(image, "shape"):
        raise UnreadableImage(f"an image is a path, a Pillow image or an array, not {type(image)}")
    if reading.channels:
        from vit_jax.data.bands import Bands

        return Bands.of(np.asarray(image), reading.channels).as_kind(reading.values)
    return _opaque(Image.fromarray(_as_uint8(np.asarray(image), reading.bit_depth)))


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
            return _read_tiff(stream, reading)
        if start.startswith(_JPEG):
            return _read_jpeg(stream.read(), reading)
        convert = _to_bands if reading.channels else to_rgb
        return convert(Image.open(stream, formats=formats()), reading, stream)


def _read_tiff(stream: BinaryIO, reading: DecodeOptions) -> "AnyImage":
    from vit_jax.data import tiff

    if reading.channels:
        bands = tiff.read_bands(stream, reading.channels, reading.first_page)
        return bands.as_kind(reading.values)
    return to_rgb(tiff.open_as_colour(stream, reading.first_page), reading, stream)


def _read_jpeg(data: bytes, reading: DecodeOptions) -> "AnyImage":
    from vit_jax.data import jpeg

    def read(data: bytes) -> "AnyImage":
        stream = io.BytesIO(data)
        image = Image.open(stream, formats=["JPEG"])
        header_bytes = stream.tell()  # Pillow has read up to the compressed pixels.
        _check_size(image)
        if reading.channels:
            return _to_bands(image, reading, None)
        if reading.needed:
            rgb = jpeg.decode_part(image, data, _orientation(image), reading.needed, to_rgb)
        else:
            needs_eighth = jpeg.choose_scale(image, reading.side)
            rgb = to_rgb(image)
            if needs_eighth:
                smallest = dataclasses.replace(reading, side=1)
                rgb.info["to_hash"] = lambda: _read_jpeg(data, smallest)
        rgb.info["jpeg"] = data[header_bytes:]
        return rgb

    try:
        return read(data)
    except OSError:
        if repaired := jpeg.with_end_marker(data):
            return read(repaired)
        raise


def to_rgb(
    image: Image.Image, reading: DecodeOptions = AS_DECLARED, stream: BinaryIO | None = None
) -> Image.Image:
    """Unlike `convert("RGB")`, this honours orientation, depth, colour profile and transparency.

    For a 16-bit image that declares no depth, `info["used_bits"]` is how many its values need.
    """
    _check_size(image)
    profile = image.info.get("icc_profile")
    missing = None
    if image.format == "TIFF" and stream and _orientation(image) == 1:
        from vit_jax.data import tiff

        missing = tiff.missing_in(image, stream)
    info: dict[Any, Any] = {}
    if _is_deep(image):
        from vit_jax.data import bit_depth

        image, used_bits = bit_depth.in_8_bits(
            image, stream, reading.bit_depth, reading.check_depth, missing, upright
        )
        info = {"used_bits": used_bits} if used_bits else {}
    elif missing is not None:
        stored = image
        info = {"to_hash": lambda: to_rgb(stored)}
        image = tiff.filled_image(image, missing)
    else:
        image = upright(image)
    if profile:
        from vit_jax.data.colour_profiles import in_srgb

        image = in_srgb(image, profile)
    image = _opaque(image)
    image.info = info
    return image


def _is_deep(image: Any) -> bool:
    """Says whether an image has over 8 bits a sample. For colour, only the raw mode tells."""
    if image.mode.startswith(("I", "F")):
        return True
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF", "PPM"):
        return False
    arguments = tiles[0].args
    raw_mode = arguments[0] if isinstance(arguments, tuple) else arguments
    return ";16" in raw_mode or arguments == ("RGB", 65535)


def _to_bands(image: Image.Image, reading: DecodeOptions, stream: BinaryIO | None) -> "Bands":
    """Returns an ordinary image's channels as numbers. For one channel, the image is made grey."""
    from vit_jax.data.bands import ANY_CHANNELS, Bands

    _check_size(image)
    is_deep_grey = image.mode.startswith(("I", "F"))
    is_colour = reading.channels in (1, 3, ANY_CHANNELS) or image.mode == "P"
    if is_colour and not is_deep_grey:
        image = to_rgb(image, reading, stream).convert("L" if reading.channels == 1 else "RGB")
    array = np.asarray(upright(image))
    return Bands.of(array, reading.channels, "samples").as_kind(reading.values)


_RGB_CHANNELS = (1, 3, 4)
_LAYOUT = (
    "for RGB, an array must be [rows, columns] or [rows, columns, channels], with 1, 3 or 4 "
    "channels: integers from 0 to 255, or floats from 0 to 1"
)


def _as_uint8(array: np.ndarray, bit_depth: int) -> np.ndarray:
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
                "For uint16, give load its bit_depth"
                if is_deep
                else "Leave normalising to the model"
            )
            raise UnreadableImage(
                f"this {array.dtype} array has values from {array.min()} to {array.max()}: "
                f"{_LAYOUT}. {fix}"
            )
        array = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    return array[..., 0] if array.shape[2:] == (1,) else array


def upright(image: Image.Image) -> Image.Image:
    """Returns a rotated copy without EXIF. Pillow's own function fails on a mistyped tag."""
    bare = image.copy()
    bare.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
    if (orientation := _orientation(image)) != 1:
        bare.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # As in a viewer, unreadable EXIF turns nothing.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(image: Image.Image) -> None:
    """Refuses a huge image from its header, before any decoding."""
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)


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
        raise UnreadableImage(_TOO_LARGE) from None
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
