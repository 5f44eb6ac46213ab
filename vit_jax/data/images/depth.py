"""Pictures with over 8 bits for a sample: what their values mean."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, BinaryIO

from PIL import ExifTags, Image

from vit_jax.data.images.mending import png_chunks
from vit_jax.messages import say_once

SLIVER = 0.25  # Of the range. Values of 14 bits stay below it in a 16-bit file.


@dataclasses.dataclass(frozen=True)
class Meaning:
    deep: bool = False
    bits: int = 0  # In use, where that is known to be other than 16.
    inverted: bool = False  # 0 is white.
    maybe_unscaled: bool = False  # PNG says that `bits` were scaled up to 16. Not all writers do.


def declared(image: Any, stream: BinaryIO | None, bit_depth: int) -> Meaning:
    """Call it before the picture is decoded. The user's `bit_depth` goes before the file's word."""
    if (
        image.format == "PPM"
        and (tiles := getattr(image, "tile", None))
        and tiles[0].args == ("RGB", 65535)
    ):
        if bit_depth > 8:  # Pillow scales 16-bit colour by the white that it is told.
            image.tile = [tiles[0]._replace(args=("RGB", 2**bit_depth - 1))]
        return Meaning(True)
    if not (image.mode.startswith(("I", "F")) or ";16" in _raw_mode(image)):
        return Meaning()
    if image.format == "TIFF":
        tags, names = image.tag_v2, ExifTags.Base
        bits, signed = (_first(tags.get(n, 1)) for n in (names.BitsPerSample, names.SampleFormat))
        bits -= signed == 2
        most = _first(tags.get(names.MaxSampleValue) or tags.get(names.SMaxSampleValue, 0))
        if most > 255:
            bits = min(bits, int(most).bit_length())
        inverted = tags.get(names.PhotometricInterpretation) == 0
        return Meaning(True, bit_depth or bits * (bits < 16), inverted)
    if image.format == "PNG" and stream and not bit_depth:
        significant = next((body for kind, body in png_chunks(stream) if kind == b"sBIT"), b"")
        bits = max(significant[:3] if len(significant) > 2 else significant[:1], default=16)
        return Meaning(True, bits * (bits < 16), maybe_unscaled=True)
    if image.format == "PPM" and getattr(image, "tile", None) and image.tile[0].codec_name != "raw":
        return Meaning(True)  # It names its own white, and Pillow scales by that.
    return Meaning(True, bit_depth)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _raw_mode(image: Any) -> str:
    tiles = getattr(image, "tile", None)
    return str(_first(tiles[0].args)) if tiles and image.format in ("PNG", "TIFF") else ""


def low_bytes(image: Any, stream: BinaryIO | None) -> Image.Image | None:
    """Of 16-bit colour, Pillow keeps the high bytes. With the byte order swapped, the low."""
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


def warn_of_sliver(peaks: Sequence[float], what: str) -> None:
    """`peaks` are deep pictures' largest values, as shares of white."""
    if 0 < (peak := max(peaks, default=0)) <= SLIVER:
        bits = max(9, math.ceil(math.log2(peak * 65535)))
        say_once(
            f"Warning: {what} use only {peak:.1%} of their range, so most contrast is lost. "
            f"If they hold {bits}-bit values in 16-bit files, train with "
            f"--config.data.bit_depth={bits}, which the model remembers."
        )
