"""A split whose every picture has been read once: held as one array, or read again on demand."""

import dataclasses
import hashlib
import time
from pathlib import Path

import numpy as np
import PIL
from PIL import Image

from vit_jax.cache import Arrays, cached_arrays, digest
from vit_jax.data.images.depth import warn_of_sliver
from vit_jax.data.images.examples import Examples
from vit_jax.data.images.pictures import UnreadablePicture, picture_hash
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.messages import InputError, listed, progress_bar, say

MAX_BYTES_IN_MEMORY = 2**30
# Part of every cache key for pixels, so that an edit to the code that makes them takes effect.
_READERS = [
    Path(__file__).with_name(f"{name}.py")
    for name in ("pictures", "depth", "mending", "profiles", "preprocessing")
]
DECODER = digest(PIL.__version__, *(file.read_bytes() for file in _READERS))


@dataclasses.dataclass(frozen=True)
class Split:
    examples: Examples
    preprocessing: Preprocessing
    hashes: np.ndarray  # Of each picture's own pixels, whatever its name or file format.
    array: np.ndarray | None  # uint8 [examples, rows, columns, 3], or None when streamed.
    seconds: float  # That it took to read.

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def labels(self) -> np.ndarray:
        return self.examples.labels

    @property
    def streamed(self) -> bool:
        return self.array is None

    def pixels(self, rows: np.ndarray) -> np.ndarray:
        if self.array is not None:
            return self.array[rows]
        pixels = np.empty((len(rows), *self.preprocessing.size, 3), np.uint8)
        for place, row in enumerate(rows):
            name = self.examples.names[row]
            try:
                pixels[place] = self.preprocessing.fit(self.examples.read(name))
            except UnreadablePicture as error:
                raise InputError(f"{name} can no longer be read: {error}. Put it back.") from error
        return pixels

    def take(self, rows: np.ndarray) -> "Split":
        array = None if self.array is None else self.array[rows]
        return Split(self.examples.take(rows), self.preprocessing, self.hashes[rows], array, 0.0)

    def spread_sample(self, max_pixels: int = 2**20) -> np.ndarray:
        """Pictures from all over the split, for statistics. It does not depend on any seed."""
        rows, columns = self.preprocessing.size
        count = min(len(self), max(16, max_pixels // (rows * columns)))
        return self.pixels(np.linspace(0, len(self) - 1, count).astype(int))

    def fingerprint(self) -> str:
        return f"{len(self)} images, fingerprint {digest(self.hashes, self.labels)[:16]}"


@dataclasses.dataclass(frozen=True)
class ImageData:
    class_names: list[str]  # Each different label, as text. The splits' labels index them.
    splits: dict[str, Split]


def read_splits(
    splits: dict[str, Examples],
    preprocessing: Preprocessing,
    *,
    stream: str = "auto",
    skip_unreadable: bool = False,
    skip_flag: str = "--config.data.skip_unreadable=true",
) -> dict[str, Split]:
    """Reads every picture, so that a bad file stops a run before it starts and not hours in."""
    size = sum(map(len, splits.values())) * 3 * preprocessing.size[0] * preprocessing.size[1]
    keep = stream == "never" or (stream == "auto" and size <= MAX_BYTES_IN_MEMORY)
    geometry = preprocessing.geometry if keep else None
    read, problems, peaks = {}, [], []
    for name, examples in splits.items():
        started = time.perf_counter()
        examples = examples.read_with(**preprocessing.reading)
        scan = _cached_scan(name, examples, geometry)
        peaks += scan["peaks"].tolist()
        bad = scan["bad rows"]
        problems += [f"{examples.names[r]}: {why}" for r, why in zip(bad, scan["why"], strict=True)]
        good = examples.take(np.delete(np.arange(len(examples)), bad))
        read[name] = Split(
            good, preprocessing, scan["hashes"], scan.get("pixels"), time.perf_counter() - started
        )
    warn_of_sliver(peaks, f"the {len(peaks):,} deep pictures")
    if problems:
        report = f"{len(problems):,} picture(s) cannot be read:{listed(problems, 50)}"
        if not skip_unreadable or not all(map(len, read.values())):
            raise InputError(f"{report}\nReplace or remove them, or skip them with {skip_flag}.")
        say(f"Warning: skipping these. {report}")
    return read


def _cached_scan(split: str, examples: Examples, geometry: Preprocessing | None) -> Arrays:
    key = hashlib.sha256(repr(("scan", DECODER, geometry, examples.reading)).encode())
    for name in examples.names:
        key.update(repr((name, examples.stamp(name))).encode())
    scan = cached_arrays(key.hexdigest(), lambda: _scan(split, examples, geometry))
    # A failure may have had a passing cause, such as a decoder that has since been installed.
    for row in scan["bad rows"]:
        try:
            examples.read(examples.names[row])
        except UnreadablePicture:
            continue
        return _scan(split, examples, geometry)
    return scan


def _scan(split: str, examples: Examples, geometry: Preprocessing | None) -> Arrays:
    hashes = np.empty(len(examples), np.uint64)
    pixels = np.empty((len(examples), *geometry.size, 3) if geometry else 0, np.uint8)
    problems: dict[int, str] = {}
    peaks = []

    def use(image: Image.Image) -> tuple[int, float | None, np.ndarray | None]:
        fitted = geometry.fit(image) if geometry else None
        return picture_hash(image), image.info.get("peak"), fitted

    options = {"desc": f"Reading {split}", "unit": " images", "leave": False, "delay": 1}
    results = progress_bar(examples.read_each(use), total=len(examples), **options)
    for row, found in enumerate(results):
        if isinstance(found, UnreadablePicture):
            problems[row] = str(found)
            continue
        place = row - len(problems)
        hashes[place], peak, fitted = found
        peaks += [] if peak is None else [peak]
        if geometry:
            pixels[place] = fitted
    count = len(examples) - len(problems)
    return {
        "hashes": hashes[:count],
        "peaks": np.array(peaks, float),
        "bad rows": np.array(list(problems), int),
        "why": np.array(list(problems.values()), str),
    } | ({"pixels": pixels[:count]} if geometry else {})


def warn_of_leaks(splits: dict[str, Split]) -> None:
    """A picture that is in two splits makes the later one's score too good."""
    names = list(splits)
    for index, first in enumerate(names):
        for second in names[index + 1 :]:
            one, other = splits[first], splits[second]
            _, rows, twins = np.intersect1d(one.hashes, other.hashes, return_indices=True)
            pairs = [
                f"{one.examples.names[row]} = {other.examples.names[twin]}"
                for row, twin in zip(rows, twins, strict=True)
            ]
            if pairs:
                say(
                    f"Warning: {len(pairs):,} picture(s) are in both {first} and {second}, which "
                    f"flatters the score:{listed(pairs, 5)}"
                )
