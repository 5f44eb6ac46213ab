"""Decodes an image to pixels, in the same way for training and for inference."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageCms,
    ImageOps,
    ImageSequence,
    PngImagePlugin,
    UnidentifiedImageError,
)
from PIL.JpegImagePlugin import JpegImageFile

from vit_jax.data.bands import ANY_CHANNELS, AnyImage, Bands, read_tiff
from vit_jax.messages import UnreadableImage

# Pillow warns of what is handled below. `catch_warnings` around each call is not thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Editors leave megabytes of history in a PNG, and Pillow's default limit is one.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**26)

MAX_PIXELS = 120_000_000  # Above the largest phone cameras' usual output; 360 MB when decoded.
LARGE_PIXELS = 2**21  # A larger JPEG is decoded at a half, a quarter or an eighth of its size.
SPARE_DETAIL = 1.4  # It keeps this many times the wanted side, for the model's own resizing.
BACKGROUND = "white"  # What shows through transparency, as in a browser.

_HEIC = (".heic", ".heif")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", *_HEIC),
)
# Pillow picks a decoder by content, and some of the others start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF", "HEIF")


# From an image's width and height to the scale at which it is needed, and the last row that is.
Needed = Callable[[tuple[int, int]], tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class DecodeOptions:
    bit_depth: int = 0  # How many bits of a deep image are in use. 0: as its file declares.
    side: int = 0  # How many pixels will be wanted along the shorter side, at most. 0: all.
    first_page: bool = True  # Whether to take a TIFF's first page for all of it, or to refuse it.
    channels: int = 0  # 0 gives 8-bit RGB. Any other number gives `Bands`,
    values: str = ""  # with values of this kind.
    needed: Needed | None = None  # See `_part_of_jpeg`.


@dataclasses.dataclass(frozen=True)
class Depth:
    deep: bool = False
    bits: int = 0  # In use, where that is known to be other than 16.
    inverted: bool = False  # 0 is white.
    maybe_unscaled: bool = False  # PNG says that `bits` were scaled up to 16. Not all writers do.


AS_DECLARED = DecodeOptions()


def decoded(image: Any, reading: DecodeOptions = AS_DECLARED) -> Any:
    """Takes a path, a file's bytes, a Pillow image or an array."""
    if isinstance(image, str | os.PathLike):
        return read_image(os.path.expanduser(image), reading)
    if isinstance(image, bytes):
        return read_image(io.BytesIO(image), reading)
    if isinstance(image, Image.Image):
        with as_unreadable():  # Pillow may not have read its file yet.
            return _bands(image, reading) if reading.channels else to_rgb(image, reading)
    if not hasattr(image, "shape"):
        raise UnreadableImage(f"an image is a path, a Pillow image or an array, not {type(image)}")
    if reading.channels:
        return Bands.of(np.asarray(image), reading.channels).as_kind(reading.values)
    return _opaque(Image.fromarray(_as_bytes(np.asarray(image))))


def read_image(file: str | Path | BinaryIO, reading: DecodeOptions = AS_DECLARED) -> Any:
    """Decodes an image as a viewer shows it: upright, in 8-bit sRGB, and its first frame.

    For a 16-bit image that declares no depth, `info["used_bits"]` is how many its values need.
    """
    # Given a path, Pillow maps some TIFFs into memory, and then misreads the rotated ones.
    with (
        as_unreadable(str(file)),
        open(file, "rb") if isinstance(file, str | Path) else file as stream,
    ):
        start = stream.read(len(_NPY))
        stream.seek(0)
        if start == _NPY:
            return decoded(np.load(stream), reading)
        if reading.channels and start.startswith(_TIFF):
            return read_tiff(stream, reading.channels, reading.first_page).as_kind(reading.values)
        try:
            return _decoded(Image.open(stream, formats=formats()), reading, stream)
        except OSError as error:
            stream.seek(0)
            if isinstance(error, UnidentifiedImageError) and start.startswith(_TIFF):
                count = read_tiff(stream, ANY_CHANNELS, False).values.shape[2]
                raise UnreadableImage(f"its {count} channel(s) are not RGB") from None
            if not (start.startswith(_JPEG) and (whole := _with_end_marker(stream.read()))):
                raise
            return _decoded(whole[0], reading, whole[1])


@contextlib.contextmanager
def as_unreadable(name: str = "") -> Iterator[None]:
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


_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels; scale it down"


def hash_of(content: bytes) -> int:
    return int(hashlib.sha256(content).hexdigest()[:16], 16)


def image_hash(image: AnyImage) -> int:
    """Hashes an image's pixels. A large JPEG is always hashed at an eighth of its size."""
    return hash_of((image.info["eighth"]() if "eighth" in image.info else image).tobytes())


def quick_hash(image: AnyImage) -> int:
    """Hashes a JPEG's compressed pixels, which needs no decoding. Others have `image_hash`."""
    return hash_of(image.info["jpeg"]) if "jpeg" in image.info else image_hash(image)


def _decoded(image: Image.Image, reading: DecodeOptions, stream: BinaryIO) -> AnyImage:
    if reading.channels:
        return _bands(image, reading)
    if isinstance(image, JpegImageFile):
        return _jpeg(image, reading, stream)
    if not reading.first_page and (pages := _pages(image)) > 1:
        raise UnreadableImage(
            f"it has {pages} pages, and only the first would be seen; train with "
            "--config.data.channels=N to take them all, or with --config.data.first_page=true"
        )
    samples = getattr(image, "tag_v2", {}).get(ExifTags.Base.SamplesPerPixel, 1)
    if not reading.first_page and samples > len(image.mode.partition(";")[0].rstrip("X")):
        raise UnreadableImage(f"its {samples} channels are not RGB")
    return to_rgb(image, reading, stream)


def _jpeg(image: JpegImageFile, reading: DecodeOptions, stream: BinaryIO) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)
    header = stream.tell()  # Pillow has read up to the compressed pixels.
    stream.seek(0)
    data, width, large = stream.read(), image.width, image.width * image.height > LARGE_PIXELS
    if reading.needed:
        rgb = _part_of_jpeg(image, data, reading.needed)
    else:
        if large and (side := round(SPARE_DETAIL * reading.side)):
            image.draft(None, (side, side))
        rgb = to_rgb(image, reading, stream)
        if large and reading.side != 1 and image.width > math.ceil(width / 8):
            smallest = dataclasses.replace(reading, side=1)
            rgb.info["eighth"] = lambda: read_image(io.BytesIO(data), smallest)
    rgb.info["jpeg"] = data[header:]
    return rgb


def _part_of_jpeg(image: Image.Image, data: bytes, needed: Needed) -> Image.Image:
    """Decodes only down to the last row that is needed, and at the smallest scale that will do.

    Its `info` has the `whole_size`, the `scale`, and any colour `profile` still to be applied.
    """
    orientation, (width, height) = _orientation(image), image.size
    size = (height, width) if 5 <= orientation <= 8 else (width, height)
    scale, last_row = needed(size)
    rows = int(last_row) + 24  # The colours of a row are interpolated from the block below.
    if orientation == 1 and rows < height:
        image = Image.open(io.BytesIO(_with_height(data, image.size, rows)), formats=["JPEG"])
    drafted = image.draft(None, tuple(math.ceil(side * scale) for side in image.size))  # type: ignore[arg-type]
    profile = image.info.pop("icc_profile", None) if image.mode == "RGB" else None
    # In one piece, since after each the thread must wait for Python's lock.
    image.decodermaxblock = len(data)  # type: ignore[attr-defined]
    image.load()
    image = image if image.mode == "RGB" and orientation == 1 else to_rgb(image)
    scale = drafted[1][2] / width if drafted else 1.0
    image.info = {"whole_size": size, "scale": scale, "profile": profile}
    return image


def _with_height(data: bytes, size: tuple[int, int], rows: int) -> bytes:
    """Lowers the height in a JPEG's header. The decoder then stops there, and skips the rest."""
    place = 2
    while data[place] == 0xFF and data[place + 1] not in (0xC0, 0xC1, 0xC2, 0xDA, 0xFF):
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    if data[place + 5 : place + 9] != size[1].to_bytes(2) + size[0].to_bytes(2):
        return data
    return data[: place + 5] + rows.to_bytes(2) + data[place + 7 :]


def _bands(image: Image.Image, reading: DecodeOptions) -> Bands:
    """Gives an ordinary image's channels as numbers. For one channel, it is made grey."""
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(_TOO_LARGE)
    is_deep = image.mode.startswith(("I", "F"))
    if not is_deep and (reading.channels in (1, 3, ANY_CHANNELS) or image.mode == "P"):
        image = to_rgb(image).convert("L" if reading.channels == 1 else "RGB")
    array = np.asarray(upright(image))
    return Bands.of(array, reading.channels, "samples").as_kind(reading.values)


_LAYOUT = (
    "for RGB, an array must be [rows, columns] or [rows, columns, channels], with 1, 3 or 4 "
    "channels: integers from 0 to 255, or floats from 0 to 1"
)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and len(set(array.shape)) > 1:
        raise UnreadableImage(
            f"an array of shape {array.shape} looks channels-first. Move the channels last, with "
            f"np.moveaxis(array, -3, -1): {_LAYOUT}"
        )
    if not array.size or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise UnreadableImage(f"an array of shape {array.shape} is not an image: {_LAYOUT}")
    if array.dtype != np.uint8:
        white = 255 if np.issubdtype(array.dtype, np.integer) else 1
        if not 0 <= array.min() <= array.max() <= white:
            raise UnreadableImage(
                f"this {array.dtype} array has values from {array.min()} to {array.max()}: "
                f"{_LAYOUT}. Leave normalising to the model"
            )
        array = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    return array[..., 0] if array.shape[2:] == (1,) else array


def _pages(image: Any) -> int:
    """Counts a TIFF's pages of full size. The smaller ones are previews of the first."""
    if image.format != "TIFF" or image.n_frames == 1:
        return 1
    size, sizes = image.size, [page.size for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return sizes.count(size)


def to_rgb(
    image: Image.Image, reading: DecodeOptions = AS_DECLARED, stream: BinaryIO | None = None
) -> Image.Image:
    """Unlike `convert("RGB")`, this honours orientation, depth, colour profile and transparency."""
    if image.width * image.height > MAX_PIXELS:  # Known from the header, before any decoding.
        raise UnreadableImage(_TOO_LARGE)
    depth = declared_depth(image, stream, reading.bit_depth)
    unexplained = image.mode == "I" and image.format != "PPM" and not depth.bits
    if unexplained and 0 < np.asarray(image).max() <= 255:
        raise UnreadableImage("its 32-bit values do not say what white is; save it in 8 or 16 bits")
    low = low_bytes(image, stream) if depth.bits else None
    profile = image.info.get("icc_profile")
    is_open = depth.deep and not depth.bits and image.mode != "F"  # Its depth is not settled.
    image, peak = upright(image), 0.0
    if image.mode.startswith(("I", "F")) or low:
        image, peak = _in_8_bits(image, low and upright(low), depth)
    elif depth.deep:
        peak = (int(np.asarray(image)[..., :3].max()) + 0.99) / 256
    image = _opaque(in_srgb(image, profile) if profile else image)
    image.info = {"used_bits": max(8, int(peak * 65535).bit_length())} if is_open else {}
    return image


def _in_8_bits(
    image: Image.Image, low: Image.Image | None, depth: Depth
) -> tuple[Image.Image, float]:
    values, white = np.asarray(image), 1 if image.mode == "F" else 2 ** (depth.bits or 16) - 1
    if low:
        values = values[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3]
    if depth.maybe_unscaled and values.max() > white:
        white = 65535
    if not 0 <= values.min() <= values.max() <= white:
        fix = "save it in 8 or 16 bits" if white in (1, 65535) else "check data.bit_depth"
        raise UnreadableImage(f"its values are not from 0 to {white}; {fix}")
    levels = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    levels = 255 - levels if depth.inverted else levels
    if "transparency" in image.info and not low:
        levels[values == image.info["transparency"]] = 255
    result = Image.fromarray(levels)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result, values.max() / white


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def upright(image: Image.Image) -> Image.Image:
    """Gives a rotated copy without EXIF. Pillow's own function fails on a mistyped tag."""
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


@functools.cache
def formats() -> list[str]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


# Images with over 8 bits for a sample: what their values mean.


MAX_CAMERA_BITS = 14  # Cameras put 10, 12 or 14 bits in a 16-bit file, and often do not say so.


def declared_depth(image: Any, stream: BinaryIO | None, bit_depth: int) -> Depth:
    """Reads the bit depth from the header, before decoding. The user's `bit_depth` overrides it."""
    if (
        image.format == "PPM"
        and (tiles := getattr(image, "tile", None))
        and tiles[0].args == ("RGB", 65535)
    ):
        if bit_depth > 8:  # Pillow scales 16-bit colour by the white that it is told.
            image.tile = [tiles[0]._replace(args=("RGB", 2**bit_depth - 1))]
        return Depth(True)
    if not (image.mode.startswith(("I", "F")) or ";16" in _raw_mode(image)):
        return Depth()
    if image.format == "TIFF":
        tags, names = image.tag_v2, ExifTags.Base
        bits, signed = (_first(tags.get(n, 1)) for n in (names.BitsPerSample, names.SampleFormat))
        bits -= signed == 2
        most = _first(tags.get(names.MaxSampleValue) or tags.get(names.SMaxSampleValue, 0))
        if most > 255:
            bits = min(bits, int(most).bit_length())
        inverted = tags.get(names.PhotometricInterpretation) == 0
        return Depth(True, bit_depth or (bits if bits < 16 else 0), inverted)
    if image.format == "PNG" and stream and not bit_depth:
        significant = next((body for kind, body in png_chunks(stream) if kind == b"sBIT"), b"")
        bits = max(significant[:3] if len(significant) > 2 else significant[:1], default=16)
        return Depth(True, (bits if bits < 16 else 0), maybe_unscaled=True)
    if image.format == "PPM" and getattr(image, "tile", None) and image.tile[0].codec_name != "raw":
        return Depth(True)  # It names its own white, and Pillow scales by that.
    return Depth(True, bit_depth)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _raw_mode(image: Any) -> str:
    tiles = getattr(image, "tile", None)
    return str(_first(tiles[0].args)) if tiles and image.format in ("PNG", "TIFF") else ""


def low_bytes(image: Any, stream: BinaryIO | None) -> Image.Image | None:
    """Decodes the low bytes of 16-bit colour, which Pillow drops, by swapping the byte order."""
    raw = _raw_mode(image)
    if not stream or not raw.startswith(("RGB;16", "RGBA;16")):
        return None
    swapped = raw[:-1] + ("L" if raw.endswith("B") else "B")
    other: Any = Image.open(stream, formats=[image.format])
    other.tile = [
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
        for tile in other.tile
    ]
    other.load()
    return other


# From the colours of an embedded ICC profile to sRGB, which is what models are trained on.


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts from an ICC profile to sRGB. As a viewer does, it ignores a damaged profile."""
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not isinstance(profile, bytes) or not (transform := _transform(profile, mode)):
        return image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    converted = transform.apply((image.convert("RGBA") if alpha else image).convert(mode))
    if alpha:
        converted.putalpha(alpha)
    return converted


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share it.
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    # Most profiles are sRGB under another name. Leaving those out keeps the pixels exact.
    levels = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * 51
    probe = Image.fromarray(np.ascontiguousarray(levels)).convert(mode)
    moved = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(moved).max() > 1 else None


# What Pillow does not read: a PNG's other chunks, and a whole JPEG that lacks its end marker.


_PNG, _JPEG, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xff\xd9"
_NPY, _TIFF = b"\x93NUMPY", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def png_chunks(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's kind and content, up to the pixels."""
    stream.seek(len(_PNG))
    while len(header := stream.read(8)) == 8 and header[4:] != b"IDAT":
        yield header[4:], stream.read(int.from_bytes(header[:4]))
        stream.read(4)


def _with_end_marker(data: bytes) -> tuple[Image.Image, BinaryIO] | None:
    """Adds the end marker to a JPEG that lacks it, provided that no pixel is missing.

    It tries different filler bytes. If no pixel is missing, the decoder never reads them.
    """

    def ended(filling: bytes) -> tuple[Image.Image, BinaryIO]:
        whole = io.BytesIO(data.rstrip(b"\xff") + filling + _JPEG_END)
        return Image.open(whole, formats=["JPEG"]), whole

    restarts = b"".join(b"\x5a" * 64 + bytes([0xFF, 0xD0 + n]) for n in range(8))
    pixels = {ended(filling)[0].tobytes() for filling in (b"", b"\xa5" * 256, restarts * 2)}
    image, whole = ended(b"")
    return (image, whole) if len(pixels) == 1 and _has_every_scan(data, image) else None


def _has_every_scan(data: bytes, image: Image.Image) -> bool:
    """Checks a progressive JPEG, which decodes to a blurred image if it is cut between scans."""
    exact, place = set(), 2
    while marker := re.compile(rb"\xff[^\x00\xd0-\xd9\xff]").search(data, place):
        place = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0] == b"\xff\xda" and place < len(data):
            *components, first, last, bits = data[marker.end() + 3 : place]
            if bits & 15 == 0:  # It brings the last bit of these coefficients.
                exact |= {(c, n) for c in components[::2] for n in range(first, last + 1)}
    return len(exact) == 64 * len(image.getbands())
