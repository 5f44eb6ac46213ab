"""A split whose every image has been read once: held as one array, or read again on demand."""

import dataclasses
import hashlib
import time
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from vit_jax.cache import Arrays, cached_arrays, cached_rows, digest, file_checksums
from vit_jax.data.bands import AnyImage, Bands
from vit_jax.data.crops import Draws, RandomCrop
from vit_jax.data.decoding import (
    MAX_CAMERA_BITS,
    DecodeOptions,
    UnreadableImage,
    hash_of,
    image_hash,
    quick_hash,
)
from vit_jax.data.examples import Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.threads import in_parallel
from vit_jax.messages import InputError, listed, progress_bar, say

MAX_BYTES_IN_MEMORY = 2**30
DETAILS = np.dtype([("quick_hash", "u8"), ("size", "i4", 2)])  # Its size is as it was decoded.
UNREADABLE = 0  # The hash of an image that cannot be read.
# Part of every cache key for pixels, so that an edit to the code that makes them takes effect.
_READERS = [
    Path(__file__).with_name(f"{name}.py") for name in ("decoding", "bands", "preprocessing")
]
DECODER = digest(PIL.__version__, *(file.read_bytes() for file in _READERS))


@dataclasses.dataclass(frozen=True)
class ImageSplit:
    examples: Examples
    preprocessing: Preprocessing
    hashes: np.ndarray  # Of each image's own pixels, whatever its name or file format.
    array: np.ndarray | None  # [examples, rows, columns, channels], or None when streamed.
    seconds: float  # That it took to read.
    details: np.ndarray | None = None  # Each image's DETAILS.

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, row: int) -> dict[str, Any]:
        """The example, with its image as `pixels` of the model's size."""
        if self.array is not None:
            return self._example(row, self.array[row])
        row, image = self.open(row, self.examples.reading)
        return self._example(row, self.preprocessing.fit(image))

    def cropped(self, row: int, draws: Draws, crop: RandomCrop, fitted: bool) -> dict[str, Any]:
        """The example with random `crops`. Unless `fitted`, its `pixels` are the first of them."""
        example: dict[str, Any] = self[row] if fitted else {"row": row}
        reading = dataclasses.replace(self.examples.reading, needed=crop.needs(draws))
        row, image = self.open(example["row"], reading)
        crops = [crop.cut(image, each) for each in draws]
        if self.examples.dense:
            example["part"] = crop.part(image, draws[0])
        return example | self._example(row, example.get("pixels", crops[0])) | {"crops": crops}

    def _example(self, row: int, pixels: np.ndarray) -> dict[str, Any]:
        return {
            "id": self.examples.ids[row],
            "row": int(row),
            "pixels": pixels,
            "label": self.label(row),
        }

    def open(self, row: int, reading: DecodeOptions) -> tuple[int, AnyImage]:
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
        return np.stack(in_parallel(lambda row: self[row]["pixels"], list(rows)))

    def take(self, rows: np.ndarray) -> "ImageSplit":
        array, details = (None if x is None else x[rows] for x in (self.array, self.details))
        examples = self.examples.take(rows)
        return ImageSplit(examples, self.preprocessing, self.hashes[rows], array, 0.0, details)

    def is_among(self, hashes: np.ndarray) -> np.ndarray:
        """Says which images have one of these hashes, which may be of either kind."""
        quick = self.hashes if self.details is None else self.details["quick_hash"]
        return np.isin(self.hashes, hashes) | np.isin(quick, hashes)

    def sizes(self) -> np.ndarray:
        """[images, 2]: the originals' widths and heights or, if those are not known, a sample's."""
        if self.details is not None:
            return self.details["size"]
        found = self.examples.spread(64).read_each(lambda image: image.size)
        return np.array(
            [x for x in found if isinstance(x, tuple)] or [self.preprocessing.size[::-1]]
        )

    def even_sample(self, max_pixels: int = 2**20) -> np.ndarray:
        """Images from all over the split, for statistics. It does not depend on any seed."""
        rows, columns = self.preprocessing.size
        count = min(len(self), max(16, max_pixels // (rows * columns)))
        return self.pixels(np.linspace(0, len(self) - 1, count).astype(int))

    def fingerprint(self) -> str:
        labels = self.labels
        if self.examples.dense:
            labels = file_checksums([self.label(row) for row in range(len(self))])
        return f"{len(self)} images, fingerprint {digest(self.hashes, labels)[:16]}"


def read_splits(
    splits: dict[str, Examples],
    preprocessing: Preprocessing,
    *,
    stream: str = "auto",
    skip_unreadable: bool = False,
    skip_flag: str = "--config.data.skip_unreadable=true",
) -> dict[str, ImageSplit]:
    """Reads every image, so that a bad file stops a run before it starts and not hours in."""
    size = (
        sum(map(len, splits.values())) * np.empty(preprocessing.shape, preprocessing.dtype).nbytes
    )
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


def _cached_scan(split: str, examples: Examples, geometry: Preprocessing | None) -> Arrays:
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
    hashes, details = np.empty(len(examples), np.uint64), np.empty(len(examples), DETAILS)
    pixels = np.empty((len(examples), *geometry.shape), geometry.dtype) if geometry else np.empty(0)
    problems: dict[int, str] = {}

    def use(image: AnyImage) -> tuple[int, Any, np.ndarray | None]:
        hashed, quick = _both_hashes(image)
        return hashed, (quick, image.size), geometry.fit(image) if geometry else None

    options = {"desc": f"Reading {split}", "unit": " images", "leave": False, "delay": 1}
    results = progress_bar(examples.read_each(use), total=len(examples), **options)
    for row, found in enumerate(results):
        if isinstance(found, UnreadableImage):
            problems[row] = str(found)
            continue
        index = row - len(problems)
        hashes[index], details[index], fitted = found
        if geometry:
            pixels[index] = fitted
    count = len(examples) - len(problems)
    return {
        "hashes": hashes[:count],
        "details": details[:count],
        "bad rows": np.array(list(problems), int),
        "why": np.array(list(problems.values()), str),
    } | ({"pixels": pixels[:count]} if geometry else {})


def _both_hashes(image: AnyImage) -> tuple[int, int]:
    return (hashed := image_hash(image)), quick_hash(image) if "jpeg" in image.info else hashed


# What is known of an image's content, whatever its name or its file's format.


THUMBNAIL = Preprocessing((12, 12), "squash", interpolation="bilinear")
SUMMARY = np.dtype(
    [
        ("hash", "u8"),
        ("quick_hash", "u8"),
        ("used_bits", "u1"),
        ("thumbnail", "u1", (*THUMBNAIL.size, 3)),
    ]
)


def summaries(examples: Examples) -> np.ndarray:
    """Gives each image's SUMMARY. Only files that are new or were unreadable are decoded."""
    if not len(examples):
        return np.zeros(0, SUMMARY)
    examples = examples.to_compare(side=1)

    def summary(image: AnyImage) -> tuple[int, int, int, np.ndarray]:
        thumbnail = THUMBNAIL.fit(image.convert("RGB") if isinstance(image, Bands) else image)
        return *_both_hashes(image), image.info.get("used_bits", 0), thumbnail

    def compute(rows: np.ndarray) -> np.ndarray:
        options = {"total": len(rows), "desc": "Reading", "unit": " images", "leave": False}
        found = progress_bar(examples.take(rows).read_each(summary), delay=1, **options)
        return np.array(
            [(UNREADABLE, 0, 0, 0) if isinstance(x, UnreadableImage) else x for x in found], SUMMARY
        )

    stamps = (repr(examples.stamp(name)).encode() for name in examples.ids)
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
