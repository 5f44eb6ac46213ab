"""JPEGs: decoding no more of one than is needed, and repairing one that lacks its end marker."""

import dataclasses
import io
import math
import re
from typing import TYPE_CHECKING

from PIL import Image

from vit_jax.data.bands import AnyImage, to_bands
from vit_jax.data.rgb import check_size, orientation_of, to_rgb

if TYPE_CHECKING:
    from vit_jax.data.decoding import DecodeOptions, Needed

LARGE_PIXELS = 2**21  # A larger JPEG is decoded at a half, a quarter or an eighth of its size.
SPARE_DETAIL = 1.4  # The decoder keeps this many times the wanted side, for the model's resizing.
_END_MARKER = b"\xff\xd9"


def read_jpeg(data: bytes, reading: "DecodeOptions") -> AnyImage:
    """Decodes a JPEG. An RGB result's `info` has what the hashes in `decoding.py` need."""
    try:
        return _decode(data, reading)
    except OSError:
        if repaired := _with_end_marker(data):
            return _decode(repaired, reading)
        raise


def _decode(data: bytes, reading: "DecodeOptions") -> AnyImage:
    stream = io.BytesIO(data)
    image = Image.open(stream, formats=["JPEG"])
    header_bytes = stream.tell()  # Pillow has read up to the compressed pixels.
    check_size(image)
    if reading.channels:
        return to_bands(image, reading, None)
    if reading.needed:
        rgb = _decode_part(image, data, reading.needed)
    else:
        needs_eighth = _choose_scale(image, reading.side)
        rgb = to_rgb(image)
        if needs_eighth:
            smallest = dataclasses.replace(reading, side=1)
            rgb.info["to_hash"] = lambda: _decode(data, smallest)
    rgb.info["jpeg"] = data[header_bytes:]
    return rgb


def _choose_scale(image: Image.Image, side: int) -> bool:
    """Has a large JPEG decoded at the smallest scale that leaves enough pixels for `side`.

    Returns whether hashing the image needs a second decoding, at an eighth of its size.
    """
    if image.width * image.height <= LARGE_PIXELS:
        return False
    eighth = math.ceil(image.width / 8)
    if kept := round(SPARE_DETAIL * side):
        image.draft(None, (kept, kept))
    return side != 1 and image.width > eighth


def _decode_part(image: Image.Image, data: bytes, needed: "Needed") -> Image.Image:
    """Decodes only down to the last row that is needed, and at the smallest scale that will do.

    The result's `info` has the `whole_size`, the `scale`, and any colour `profile` still to apply.
    """
    width, height = image.size
    orientation = orientation_of(image)
    is_on_its_side = 5 <= orientation <= 8
    whole_size = (height, width) if is_on_its_side else (width, height)
    scale, last_row = needed(whole_size)
    rows = int(last_row) + 24  # The colours of a row are interpolated from the block below.
    if orientation == 1 and rows < height:
        image = Image.open(io.BytesIO(_with_height(data, image.size, rows)), formats=["JPEG"])
    drafted = image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    profile = image.info.pop("icc_profile", None) if image.mode == "RGB" else None
    # Decode in one piece, since after each piece the thread must wait for Python's lock.
    image.decodermaxblock = len(data)  # type: ignore[attr-defined]
    image.load()
    if image.mode != "RGB" or orientation != 1:
        image = to_rgb(image)
    scale = drafted[1][2] / width if drafted else 1.0
    image.info = {"whole_size": whole_size, "scale": scale, "profile": profile}
    return image


def _with_height(data: bytes, size: tuple[int, int], rows: int) -> bytes:
    """Lowers the height in a JPEG's header. The decoder then stops there, and skips the rest."""
    offset = 2
    while data[offset] == 0xFF and data[offset + 1] not in (0xC0, 0xC1, 0xC2, 0xDA, 0xFF):
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    if data[offset + 5 : offset + 9] != size[1].to_bytes(2) + size[0].to_bytes(2):
        return data
    return data[: offset + 5] + rows.to_bytes(2) + data[offset + 7 :]


def _with_end_marker(data: bytes) -> bytes | None:
    """Adds the end marker to a JPEG that lacks it, or returns None if any pixel is missing too.

    The check puts different filler bytes before the marker. If no pixel is missing, the decoder
    never reads them, and they all give one image.
    """

    def ended(filler: bytes) -> bytes:
        return data.rstrip(b"\xff") + filler + _END_MARKER

    restarts = b"".join(b"\x5a" * 64 + bytes([0xFF, 0xD0 + n]) for n in range(8))
    decodings = set()
    for filler in (b"", b"\xa5" * 256, restarts * 2):
        image = Image.open(io.BytesIO(ended(filler)), formats=["JPEG"])
        decodings.add(image.tobytes())
    is_whole = len(decodings) == 1 and _has_every_scan(data, len(image.getbands()))
    return ended(b"") if is_whole else None


def _has_every_scan(data: bytes, channels: int) -> bool:
    """Checks a progressive JPEG, which decodes to a blurred image if it is cut between scans."""
    exact = set()
    offset = 2
    while marker := re.compile(rb"\xff[^\x00\xd0-\xd9\xff]").search(data, offset):
        offset = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0] == b"\xff\xda" and offset < len(data):
            *components, first, last, bits = data[marker.end() + 3 : offset]
            if bits & 15 == 0:  # This scan brings the last bit of its coefficients.
                exact |= {(c, n) for c in components[::2] for n in range(first, last + 1)}
    return len(exact) == 64 * channels
