"""A split whose every image has been read once: held as one array, or read again on demand."""

import dataclasses
import hashlib
import os
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from vit_jax.cache import Arrays, cached_arrays, digest, file_checksums
from vit_jax.data.decoding import DECODER, DecodeOptions, both_hashes
from vit_jax.data.examples import LABEL_SEPARATOR, Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, UnreadableImage, listed, progress_bar, say

if TYPE_CHECKING:
    from vit_jax.data.bands import AnyImage

MAX_BYTES_IN_MEMORY = 2**30


@dataclasses.dataclass(frozen=True)
class ImageSplit:
    examples: Examples
    preprocessing: Preprocessing
    hashes: np.ndarray  # Of each image's own pixels, whatever its name or file format.
    array: np.ndarray | None  # [examples, rows, columns, channels], or None when streamed.
    seconds: float  # How long reading the split took.
    details: np.ndarray | None = None  # Each image's `DETAILS`.

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """Returns the example, with its image as `pixels` of the model's size."""
        if self.array is not None:
            return self.example(row, self.array[row])
        row, image = self.open(row, self.examples.reading)
        return self.example(row, self.preprocessing.fit(image))

    def example(self, row: int, pixels: np.ndarray) -> dict[str, Any]:
        return {
            "id": self.examples.ids[row],
            "row": int(row),
            "pixels": pixels,
            "label": self.label(row),
        }

    def open(self, row: int, reading: DecodeOptions) -> tuple[int, "AnyImage"]:
        """Decodes a row's original image, and returns it with the row."""
        name = self.examples.ids[row]
        try:
            return row, self.examples.decode(name, reading)
        except UnreadableImage as error:
            raise InputError(f"{name} can no longer be read: {error}. Put it back.") from error

    def label(self, row: int) -> str:
        return self.examples.label(row)

    @property
    def labels(self) -> np.ndarray:
        return self.examples.labels

    @property
    def streamed(self) -> bool:
        return self.array is None

    def pixels(self, rows: np.ndarray) -> np.ndarray:
        if self.array is not None:
            return self.array[rows]
        from vit_jax.data.threads import in_parallel

        return np.stack(in_parallel(lambda row: self[row]["pixels"], list(rows)))

    def take(self, rows: np.ndarray) -> "ImageSplit":
        array = None if self.array is None else self.array[rows]
        details = None if self.details is None else self.details[rows]
        examples = self.examples.take(rows)
        return ImageSplit(examples, self.preprocessing, self.hashes[rows], array, 0.0, details)

    def is_among(self, hashes: np.ndarray) -> np.ndarray:
        """Says which images have one of these hashes, which may be of either kind."""
        quick = self.hashes if self.details is None else self.details["quick_hash"]
        return np.isin(self.hashes, hashes) | np.isin(quick, hashes)

    def sizes(self) -> np.ndarray:
        """Returns the originals' widths and heights, [images, 2], or a sample's if not scanned."""
        if self.details is not None:
            return self.details["size"]
        found = self.examples.spread(64).read_each(lambda image: image.size)
        sizes = [size for size in found if isinstance(size, tuple)]
        return np.array(sizes or [self.preprocessing.size[::-1]])

    def even_sample(self, max_pixels: int = 2**20) -> np.ndarray:
        """Returns images from all over the split, for statistics. No seed affects the choice."""
        rows, columns = self.preprocessing.size
        count = min(len(self), max(16, max_pixels // (rows * columns)))
        return self.pixels(np.linspace(0, len(self) - 1, count).astype(int))

    def fingerprint(self) -> str:
        labels = self.labels
        if self.examples.dense:
            parts = [x for row in range(len(self)) for x in self.label(row).split(LABEL_SEPARATOR)]
            labels = file_checksums(list(filter(os.path.isabs, parts)))
        return f"{len(self)} images, fingerprint {digest(self.hashes, labels)[:16]}"


def read_splits(
    splits: dict[str, Examples],
    preprocessing: Preprocessing,
    *,
    stream: str = "auto",
    skip_unreadable: bool = False,
    skip_flag: str = "--config.data.skip_unreadable=true",
    check_depth: bool = True,
) -> dict[str, ImageSplit]:
    """Reads every image, so that a bad file stops a run before it starts and not hours in."""
    image_bytes = np.empty(preprocessing.shape, preprocessing.dtype).nbytes
    fits_in_memory = sum(map(len, splits.values())) * image_bytes <= MAX_BYTES_IN_MEMORY
    keep_pixels = stream == "never" or (stream == "auto" and fits_in_memory)
    geometry = preprocessing.geometry if keep_pixels else None
    reading = preprocessing.reading | {"check_depth": check_depth}
    read = {}
    problems = []
    for name, examples in splits.items():
        started = time.perf_counter()
        examples = examples.read_with(**reading)
        scan = _cached_scan(name, examples, geometry)
        for row, why in zip(scan["bad rows"], scan["why"], strict=True):
            problems.append(f"{examples.ids[row]}: {why}")
        good = examples.take(np.delete(np.arange(len(examples)), scan["bad rows"]))
        seconds = time.perf_counter() - started
        read[name] = ImageSplit(
            good, preprocessing, scan["hashes"], scan.get("pixels"), seconds, scan["details"]
        )
    if problems:
        report = f"{len(problems):,} image(s) cannot be read:{listed(problems, 50)}"
        if not skip_unreadable or not all(map(len, read.values())):
            raise InputError(f"{report}\nReplace or remove them, or skip them with {skip_flag}.")
        say(f"Warning: skipping these. {report}")
    return read


# Each split is read once, and its hashes and its pixels are cached on disk.


DETAILS = np.dtype([("quick_hash", "u8"), ("size", "i4", 2)])  # The size is the decoded image's.


def _cached_scan(split: str, examples: Examples, geometry: Preprocessing | None) -> Arrays:
    """Returns the readable images' "hashes" and "details", and with a `geometry` their "pixels".

    "bad rows" lists the other images, and "why" gives the cause for each.
    """
    key = hashlib.sha256(repr(("scan", DECODER, geometry, examples.reading)).encode())
    for name in examples.ids:
        key.update(repr(examples.stamp(name)).encode())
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
    arrays = {
        "hashes": np.empty(len(examples), np.uint64),
        "details": np.empty(len(examples), DETAILS),
    }
    if geometry:
        arrays["pixels"] = np.empty((len(examples), *geometry.shape), geometry.dtype)

    def describe(image: "AnyImage") -> dict[str, Any]:
        hashed, quick = both_hashes(image)
        pixels = geometry.fit(image) if geometry else None
        return {"hashes": hashed, "details": (quick, image.size), "pixels": pixels}

    results = progress_bar(
        examples.read_each(describe),
        total=len(examples),
        desc=f"Reading {split}",
        unit=" images",
        leave=False,
        delay=1,
    )
    problems: dict[int, str] = {}
    count = 0
    for row, found in enumerate(results):
        if isinstance(found, UnreadableImage):
            problems[row] = str(found)
            continue
        for name, array in arrays.items():
            array[count] = found[name]
        count += 1
    scan = {name: array[:count] for name, array in arrays.items()}
    scan["bad rows"] = np.array(list(problems), int)
    scan["why"] = np.array(list(problems.values()), str)
    return scan
