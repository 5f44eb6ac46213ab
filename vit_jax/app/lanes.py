"""Decodes requests' images in lanes by their size, so that a large one holds up no small one.

A file of 2 MB can hold 120 million pixels, which take seconds and half a gigabyte. A lane decodes
a fixed number of images at once, which bounds the pixels that are in memory.
"""

import asyncio
import contextlib
import io
import math
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tifffile
from fastapi import HTTPException
from PIL import Image

SMALL_PIXELS = 2**21
MEDIUM_PIXELS = 2**24
MAX_LARGE_WAITING = 8  # So large images cannot take every place in the server's queue.
JPEG_SAVING = 16  # For a classifier, a JPEG is decoded at a fraction of its size.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF", "HEIF")


class Queue:
    """Counts the requests that wait for one thing, and refuses those that are too many."""

    def __init__(self, most: float, what: str) -> None:
        self.most = most
        self.what = what
        self.waiting = 0

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        if self.waiting >= self.most:
            cause = f"The queue is full, with {self.most} {self.what}. Try again shortly."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1


class Lane:
    """`most_decoded` images may be in memory at once, since a segmenter's are decoded whole."""

    def __init__(self, threads: int, most_decoded: int, most_waiting: float = math.inf) -> None:
        self.threads = ThreadPoolExecutor(threads)
        self.room = asyncio.Semaphore(most_decoded)
        self.queue = Queue(most_waiting, "large images")

    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.threads.submit(function, *arguments))


class Lanes:
    def __init__(self, model: Any, most_decoded: int) -> None:
        self.model = model
        self.small = Lane(min(os.cpu_count() or 1, 8), most_decoded)
        self.medium = Lane(1, most_decoded=2)
        self.large = Lane(1, most_decoded=1, most_waiting=MAX_LARGE_WAITING)

    @contextlib.asynccontextmanager
    async def decoded(self, body: bytes) -> AsyncIterator[tuple[Any, Lane]]:
        """Yields the image as the model takes it, and the lane in which it holds a place."""
        pixels = await asyncio.to_thread(pixels_to_decode, body, self.model.is_segmenter)
        lane = self.large
        if pixels <= MEDIUM_PIXELS:
            lane = self.small if pixels <= SMALL_PIXELS else self.medium
        async with lane.queue.place(), lane.room:
            yield await lane.run(self.model.prepare, body), lane


def pixels_to_decode(body: bytes, needs_all: bool) -> int:
    """Reads an image's size from its header. `needs_all` is for a model that shrinks no image."""
    Image.init()
    # Any error is left for the decoder, which names its cause.
    with contextlib.suppress(Exception):
        image = Image.open(io.BytesIO(body), formats=[x for x in FORMATS if x in Image.OPEN])
        # A progressive JPEG is held in memory whole, at whatever size it is decoded.
        is_plain_jpeg = image.format in ("JPEG", "MPO") and not image.info.get("progressive")
        pixels = image.width * image.height
        return pixels // JPEG_SAVING if is_plain_jpeg and not needs_all else pixels
    with contextlib.suppress(Exception), tifffile.TiffFile(io.BytesIO(body)) as file:
        values = sum(series.size for series in file.series)  # A TIFF may have any number of bands.
        return max(values // 3, file.pages[0].size // file.pages.first.samplesperpixel)
    return len(body)  # Such as an .npy file, which is not compressed.
