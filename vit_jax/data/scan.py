"""Reads every image of a split once, and caches its hashes and its pixels on disk."""

import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np

from vit_jax.cache import Arrays, cached_arrays
from vit_jax.data.decoding import DECODER, both_hashes
from vit_jax.data.examples import Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import UnreadableImage, progress_bar

if TYPE_CHECKING:
    from vit_jax.data.bands import AnyImage

DETAILS = np.dtype([("quick_hash", "u8"), ("size", "i4", 2)])  # The size is the decoded image's.


def cached_scan(split: str, examples: Examples, geometry: Preprocessing | None) -> Arrays:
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
