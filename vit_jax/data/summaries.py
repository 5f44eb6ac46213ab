"""What is known of each image's content, whatever its name or its file's format."""

import numpy as np
from PIL import Image

from vit_jax.cache import cached_rows, digest
from vit_jax.data.bands import AnyImage
from vit_jax.data.bit_depth import is_unclear, learned_depth
from vit_jax.data.decoding import DECODER, both_hashes, hash_of
from vit_jax.data.examples import Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import UnreadableImage, progress_bar

UNREADABLE = 0  # The hash of an image that cannot be read.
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
    """Returns each image's SUMMARY. Only files that are new or were unreadable are decoded."""
    if not len(examples):
        return np.zeros(0, SUMMARY)
    check_depth = examples.reading.check_depth  # Applied last, so that one cache serves both ways.
    examples = examples.to_compare(side=1).read_with(check_depth=False)

    def compute(rows: np.ndarray) -> np.ndarray:
        results = examples.take(rows).read_each(_summary)
        bar = progress_bar(
            results, total=len(rows), desc="Reading", unit=" images", leave=False, delay=1
        )
        unreadable = (UNREADABLE, 0, 0, 0)
        return np.array([unreadable if isinstance(x, UnreadableImage) else x for x in bar], SUMMARY)

    stamps = (repr(examples.stamp(name)).encode() for name in examples.ids)
    ids = np.fromiter(map(hash_of, stamps), np.uint64)
    found = cached_rows(digest("summaries", DECODER, examples.reading), ids, compute)
    failed = np.flatnonzero(found["hash"] == UNREADABLE)
    found[failed] = compute(failed)
    if check_depth:
        found["hash"][is_unclear(found["used_bits"])] = UNREADABLE
    return found


def _summary(image: AnyImage) -> tuple[int, int, int, np.ndarray]:
    rgb = image if isinstance(image, Image.Image) else image.convert("RGB")
    return *both_hashes(image), image.info.get("used_bits", 0), THUMBNAIL.fit(rgb)


def content_hashes(examples: Examples) -> np.ndarray:
    return summaries(examples)["hash"].copy()


def bit_depth_of(examples: Examples) -> int:
    """Returns the depth that a camera has left unsaid in these 16-bit files, or else 0."""
    return learned_depth(summaries(examples)["used_bits"])
