"""A split whose every image has been read once: held as one array, or read again on demand."""

import dataclasses
import hashlib
import time
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from PIL import Image

from vit_jax.cache import Arrays, cached_arrays, cached_rows, digest
from vit_jax.data.decoding import MAX_CAMERA_BITS, UnreadableImage, hash_of, image_hash
from vit_jax.data.examples import Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, listed, progress_bar, say

MAX_BYTES_IN_MEMORY = 2**30
UNREADABLE = 0  # The hash of an image that cannot be read.
# Part of every cache key for pixels, so that an edit to the code that makes them takes effect.
_READERS = [Path(__file__).with_name(name) for name in ("decoding.py", "preprocessing.py")]
DECODER = digest(PIL.__version__, *(file.read_bytes() for file in _READERS))


@dataclasses.dataclass(frozen=True)
class ImageSplit:
    examples: Examples
    preprocessing: Preprocessing
    hashes: np.ndarray  # Of each image's own pixels, whatever its name or file format.
    array: np.ndarray | None  # uint8 [examples, rows, columns, 3], or None when streamed.
    seconds: float  # That it took to read.

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """The example, with its image as `pixels` of the model's size."""
        pixels = self._fitted(row) if self.array is None else self.array[row]
        return {"id": self.examples.ids[row], "pixels": pixels, "label": self.label(row)}

    def label(self, row: int) -> str:
        return self.examples.label(row)

    @property
    def labels(self) -> np.ndarray:
        return self.examples.labels

    @property
    def streamed(self) -> bool:
        return self.array is None

    def pixels(self, rows: np.ndarray) -> np.ndarray:
        return np.stack(list(map(self._fitted, rows))) if self.array is None else self.array[rows]

    def _fitted(self, row: int) -> np.ndarray:
        try:
            return self.preprocessing.fit(self.examples[row]["image"])
        except UnreadableImage as error:
            name = self.examples.ids[row]
            raise InputError(f"{name} can no longer be read: {error}. Put it back.") from error

    def take(self, rows: np.ndarray) -> "ImageSplit":
        array = None if self.array is None else self.array[rows]
        return ImageSplit(
            self.examples.take(rows), self.preprocessing, self.hashes[rows], array, 0.0
        )

    def even_sample(self, max_pixels: int = 2**20) -> np.ndarray:
        """Images from all over the split, for statistics. It does not depend on any seed."""
        rows, columns = self.preprocessing.size
        count = min(len(self), max(16, max_pixels // (rows * columns)))
        return self.pixels(np.linspace(0, len(self) - 1, count).astype(int))

    def fingerprint(self) -> str:
        return f"{len(self)} images, fingerprint {digest(self.hashes, self.labels)[:16]}"


def read_splits(
    splits: dict[str, Examples],
    preprocessing: Preprocessing,
    *,
    stream: str = "auto",
    skip_unreadable: bool = False,
    skip_flag: str = "--config.data.skip_unreadable=true",
) -> dict[str, ImageSplit]:
    """Reads every image, so that a bad file stops a run before it starts and not hours in."""
    size = sum(map(len, splits.values())) * 3 * preprocessing.size[0] * preprocessing.size[1]
    keep = stream == "never" or (stream == "auto" and size <= MAX_BYTES_IN_MEMORY)
    geometry = preprocessing.geometry if keep else None
    read, problems = {}, []
    for name, examples in splits.items():
        started = time.perf_counter()
        examples = examples.read_with(**preprocessing.reading)
        scan = _cached_scan(name, examples, geometry)
        bad = scan["bad rows"]
        problems += [f"{examples.ids[r]}: {why}" for r, why in zip(bad, scan["why"], strict=True)]
        good = examples.take(np.delete(np.arange(len(examples)), bad))
        read[name] = ImageSplit(
            good, preprocessing, scan["hashes"], scan.get("pixels"), time.perf_counter() - started
        )
    if problems:
        report = f"{len(problems):,} image(s) cannot be read:{listed(problems, 50)}"
        if not skip_unreadable or not all(map(len, read.values())):
            raise InputError(f"{report}\nReplace or remove them, or skip them with {skip_flag}.")
        say(f"Warning: skipping these. {report}")
    return read


def _cached_scan(split: str, examples: Examples, geometry: Preprocessing | None) -> Arrays:
    key = hashlib.sha256(repr(("scan", DECODER, geometry, examples.reading)).encode())
    for name in examples.ids:
        key.update(repr((name, examples.stamp(name))).encode())
    scan = cached_arrays(key.hexdigest(), lambda: _scan(split, examples, geometry))
    # A failure may have had a passing cause, such as a decoder that has since been installed.
    for row in scan["bad rows"]:
        try:
            examples.read(examples.ids[row])
        except UnreadableImage:
            continue
        return _scan(split, examples, geometry)
    return scan


def _scan(split: str, examples: Examples, geometry: Preprocessing | None) -> Arrays:
    hashes = np.empty(len(examples), np.uint64)
    pixels = np.empty((len(examples), *geometry.size, 3) if geometry else 0, np.uint8)
    problems: dict[int, str] = {}

    def use(image: Image.Image) -> tuple[int, np.ndarray | None]:
        fitted = geometry.fit(image) if geometry else None
        return image_hash(image), fitted

    options = {"desc": f"Reading {split}", "unit": " images", "leave": False, "delay": 1}
    results = progress_bar(examples.read_each(use), total=len(examples), **options)
    for row, found in enumerate(results):
        if isinstance(found, UnreadableImage):
            problems[row] = str(found)
            continue
        index = row - len(problems)
        hashes[index], fitted = found
        if geometry:
            pixels[index] = fitted
    count = len(examples) - len(problems)
    return {
        "hashes": hashes[:count],
        "bad rows": np.array(list(problems), int),
        "why": np.array(list(problems.values()), str),
    } | ({"pixels": pixels[:count]} if geometry else {})


# What is known of an image's content, whatever its name or its file's format.


THUMBNAIL = Preprocessing((12, 12), "squash", interpolation="bilinear")
SUMMARY = np.dtype([("hash", "u8"), ("used_bits", "u1"), ("thumbnail", "u1", (*THUMBNAIL.size, 3))])


def summaries(examples: Examples) -> np.ndarray:
    """Gives each image's SUMMARY. Only files that are new or were unreadable are decoded."""
    if not len(examples):
        return np.zeros(0, SUMMARY)
    examples = examples.read_with(side=1, first_page=True)

    def summary(image: Image.Image) -> tuple[int, int, np.ndarray]:
        return image_hash(image), image.info.get("used_bits", 0), THUMBNAIL.fit(image)

    def compute(rows: np.ndarray) -> np.ndarray:
        options = {"total": len(rows), "desc": "Reading", "unit": " images", "leave": False}
        found = progress_bar(examples.take(rows).read_each(summary), delay=1, **options)
        return np.array(
            [(UNREADABLE, 0, 0) if isinstance(x, UnreadableImage) else x for x in found], SUMMARY
        )

    stamps = (repr((name, examples.stamp(name))).encode() for name in examples.ids)
    ids = np.fromiter(map(hash_of, stamps), np.uint64)
    found = cached_rows(digest("summaries", DECODER, examples.reading), ids, compute)
    failed = np.flatnonzero(found["hash"] == UNREADABLE)
    found[failed] = compute(failed)
    return found


def content_hashes(examples: Examples) -> np.ndarray:
    return summaries(examples)["hash"].copy()


def bit_depth_of(examples: Examples) -> int:
    """Gives the depth that a camera has left unsaid in these 16-bit files, or else 0."""
    used = int(summaries(examples)["used_bits"].max(initial=0))
    return used + used % 2 if used <= MAX_CAMERA_BITS else 0
