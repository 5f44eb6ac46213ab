"""Deep images, which have over 8 bits a sample: which value is white, and scaling to 8 bits.

Cameras put 10, 12 or 14 bits in a 16-bit file, and often do not say so. Such a file looks just like
a dark image of 16 bits. A run learns the depth from its training set. A model that has learned none
refuses the file, unless the user gives the depth.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from vit_jax.messages import UnreadableImage

if TYPE_CHECKING:
    from vit_jax.data.decoding import DecodeOptions

MAX_CAMERA_BITS = 14
_HOW_TO_SAY = (
    "--bit-depth={0} (for training, --config.data.bit_depth={0}; in Python, bit_depth={0})"
)


@dataclasses.dataclass(frozen=True)
class Depth:
    bits: int = 16  # White is 2**bits - 1.
    is_known: bool = False  # Whether the file or the user gave `bits`, or they are only assumed.
    is_inverted: bool = False  # 0 is white.
    may_be_scaled: bool = False  # PNG asks for `bits` to be scaled up to 16. Not all writers do.


def is_unclear(used_bits: Any) -> Any:
    """Says whether a file that declares no depth may be a camera's, from the bits that it uses."""
    return (used_bits > 0) & (used_bits <= MAX_CAMERA_BITS)


def learned_depth(used_bits: np.ndarray) -> int:
    """Returns the depth at which to read a set of images, or 0 if none of them needs to be told."""
    if not is_unclear(used_bits).any():
        return 0
    return _even(int(used_bits.max()))


def _even(bits: int) -> int:
    return bits + bits % 2


def in_8_bits(
    image: Image.Image,
    stream: BinaryIO | None,
    reading: "DecodeOptions | None",
    fill: Callable[[np.ndarray], np.ndarray] | None,
    upright: Callable[[Image.Image], Image.Image],
) -> tuple[Image.Image, dict[str, int]]:
    """Returns the image upright and in 8 bits, and its `info`.

    If the depth is unknown, the info's "used_bits" is how many bits the values need.
    """
    bit_depth = reading.bit_depth if reading else 0
    depth = _depth_of(image, stream, bit_depth)
    is_grey = image.mode.startswith(("I", "F"))
    has_32_bits = image.mode == "I" and image.format != "PPM" and depth == Depth()
    needs_low_bytes = depth.is_known or depth.bits < 16 or fill is not None
    low_bytes = _low_bytes(image, stream) if needs_low_bytes else None
    if image.format == "PPM" and not is_grey and bit_depth > 8:
        _set_white(image, 2**bit_depth - 1)

    image = upright(image)
    values = np.asarray(image)
    if not is_grey and not low_bytes:  # Pillow has kept the high bytes, which is all that we need.
        peak = int(values[..., :3].max()) * 256 + 255
    else:
        if low_bytes:
            values = (
                values[..., :3].astype(np.uint16) << 8 | np.asarray(upright(low_bytes))[..., :3]
            )
        if fill:
            values = fill(values)
        peak = values.max()
        if has_32_bits and 0 < peak <= 255:
            raise UnreadableImage(
                "its 32-bit values do not say what white is; save it in 8 or 16 bits"
            )
        image = _scaled(image, values, depth)

    if depth.is_known or not peak:  # Black is black at any depth.
        return image, {}
    used_bits = max(8, int(peak).bit_length())
    if reading and reading.check_depth and is_unclear(used_bits):
        raise UnreadableImage(
            f"it uses only {used_bits} of its 16 bits, and does not say which value is white. Give "
            f"the camera's depth, as in {_HOW_TO_SAY.format(_even(used_bits))}, or 16 if the image "
            "is really that dark"
        )
    return image, {"used_bits": used_bits}


def _scaled(image: Image.Image, values: np.ndarray, depth: Depth) -> Image.Image:
    white = 1 if image.mode == "F" else 2**depth.bits - 1
    if depth.may_be_scaled and values.max() > white:
        white = 65535
    if not 0 <= values.min() <= values.max() <= white:
        fits_16_bits = image.mode != "F" and 0 <= values.min() <= values.max() <= 65535
        fix = f"give its depth, with {_HOW_TO_SAY.format('N')}"
        fix = fix if fits_16_bits else "save it in 8 or 16 bits"
        raise UnreadableImage(f"its values are not from 0 to {white}; {fix}")
    levels = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if depth.is_inverted:
        levels = 255 - levels
    if "transparency" in image.info and values.ndim == 2:
        levels[values == image.info["transparency"]] = 255
    result = Image.fromarray(levels)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result


def _depth_of(image: Any, stream: BinaryIO | None, bit_depth: int) -> Depth:
    """Reads the depth from the file's header, before decoding. `bit_depth` overrides the header."""
    depth = Depth()
    if image.format == "TIFF":
        depth = _tiff_depth(image.tag_v2)
    elif image.format == "PPM" and _is_scaled_by_pillow(image):
        return Depth(is_known=True)
    elif image.format == "PNG" and stream and not bit_depth:
        significant = next((body for kind, body in _png_chunks(stream) if kind == b"sBIT"), b"")
        without_alpha = significant[:3] if len(significant) > 2 else significant[:1]
        bits = min(16, max(without_alpha, default=16)) or 16
        depth = Depth(bits, is_known=bits < 16, may_be_scaled=True)
    if bit_depth:
        depth = dataclasses.replace(depth, bits=bit_depth, is_known=True)
    return dataclasses.replace(depth, is_known=True) if image.mode == "F" else depth


def _tiff_depth(tags: Any) -> Depth:
    names = ExifTags.Base
    is_signed = _first(tags.get(names.SampleFormat, 1)) == 2
    stored_bits = _first(tags.get(names.BitsPerSample, 1))
    room = min(16, stored_bits - 1 if is_signed else stored_bits)
    largest = _first(tags.get(names.MaxSampleValue) or tags.get(names.SMaxSampleValue, 0))
    bits = min(room, int(largest).bit_length()) if largest > 255 else room
    is_inverted = tags.get(names.PhotometricInterpretation) == 0
    return Depth(bits, stored_bits < 16 or bits < room, is_inverted)


def _is_scaled_by_pillow(image: Any) -> bool:
    """Says whether a grey PPM names a white other than 65535, by which Pillow then scales it."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and image.mode == "I" and tiles[0].codec_name != "raw")


def _set_white(image: Any, white: int) -> None:
    """Tells Pillow by which white to scale a PPM in 16-bit colour."""
    image.tile = [image.tile[0]._replace(args=("RGB", white))]


def _low_bytes(image: Any, stream: BinaryIO | None) -> Image.Image | None:
    """Decodes the low bytes of 16-bit colour, which Pillow drops, by swapping the byte order."""
    tiles = getattr(image, "tile", None)
    raw_mode = str(_first(tiles[0].args)) if tiles else ""
    if not stream or not raw_mode.startswith(("RGB;16", "RGBA;16")):
        return None
    swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    other: Any = Image.open(stream, formats=[image.format])
    other.tile = [
        tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
        for tile in other.tile
    ]
    other.load()
    return other


def _png_chunks(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Yields each chunk's kind and content, up to the pixels."""
    stream.seek(8)  # The signature.
    while len(header := stream.read(8)) == 8 and header[4:] != b"IDAT":
        yield header[4:], stream.read(int.from_bytes(header[:4]))
        stream.read(4)  # The checksum.


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value
