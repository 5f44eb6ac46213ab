"""Whole pictures that Pillow refuses: PNGs with much metadata, and JPEGs with no end marker."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from PIL import Image

MAX_PROFILE_BYTES = 2**26
_PNG, _JPEG, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xff\xd9"


def mended(stream: BinaryIO) -> tuple[Image.Image, BinaryIO] | None:
    """The picture and the bytes that it is read from, or None if it is not of those kinds."""
    stream.seek(0)
    start = stream.read(len(_PNG))
    if start == _PNG:
        return _without_metadata(stream)
    return _with_end_marker(start + stream.read()) if start.startswith(_JPEG) else None


def png_chunks(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's kind and content, up to the pixels."""
    stream.seek(len(_PNG))
    while len(header := stream.read(8)) == 8 and header[4:] != b"IDAT":
        yield header[4:], stream.read(int.from_bytes(header[:4]))
        stream.read(4)


def _without_metadata(stream: BinaryIO) -> tuple[Image.Image, BinaryIO] | None:
    stream.seek(0)
    data, kept, place, profile = stream.read(), [_PNG], len(_PNG), b""
    while place + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, place)
        chunk, place = data[place : place + length + 12], place + length + 12
        if kind == b"iCCP":
            packed = chunk[8:-4].partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(packed, MAX_PROFILE_BYTES)
        elif kind not in (b"zTXt", b"iTXt", b"tEXt"):
            kept.append(chunk)
    image = Image.open(slim := io.BytesIO(b"".join(kept)), formats=["PNG"])
    image.info["icc_profile"] = profile
    return image, slim


def _with_end_marker(data: bytes) -> tuple[Image.Image, BinaryIO] | None:
    """If no pixel is missing, the decoder never looks at what is put before the marker."""

    def ended(filling: bytes) -> tuple[Image.Image, BinaryIO]:
        whole = io.BytesIO(data.rstrip(b"\xff") + filling + _JPEG_END)
        return Image.open(whole, formats=["JPEG"]), whole

    restarts = b"".join(b"\x5a" * 64 + bytes([0xFF, 0xD0 + n]) for n in range(8))
    pixels = {ended(filling)[0].tobytes() for filling in (b"", b"\xa5" * 256, restarts * 2)}
    image, whole = ended(b"")
    return (image, whole) if len(pixels) == 1 and _has_every_scan(data, image) else None


def _has_every_scan(data: bytes, image: Image.Image) -> bool:
    """A progressive file that is cut between two scans decodes, to a blurred picture."""
    exact, place = set(), 2
    while marker := re.compile(rb"\xff[^\x00\xd0-\xd9\xff]").search(data, place):
        place = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0] == b"\xff\xda" and place < len(data):
            *components, first, last, bits = data[marker.end() + 3 : place]
            if bits & 15 == 0:  # It brings the last bit of these coefficients.
                exact |= {(c, n) for c in components[::2] for n in range(first, last + 1)}
    return len(exact) == 64 * len(image.getbands())
