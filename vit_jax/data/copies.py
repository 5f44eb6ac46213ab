"""Finds images that are the same photograph: resized, saved again, mirrored or rotated.

Thumbnails propose the pairs, and the images themselves decide. Parts under a fixed camera have the
same thumbnail too, but each has its own fine detail, which only a copy repeats.
"""

import itertools
from collections.abc import Iterable

import numpy as np
from PIL import Image

from vit_jax.cache import cached_arrays, cached_rows, digest
from vit_jax.data.decoding import DECODER, hash_of
from vit_jax.data.examples import Examples
from vit_jax.data.neighbours import BLOCK, nearest, unit
from vit_jax.data.summaries import THUMBNAIL, UNREADABLE, summaries
from vit_jax.data.threads import on_all_cores
from vit_jax.messages import UnreadableImage, progress_bar

SAME_LOOK = 0.02  # A copy's thumbnail is within this cosine distance of its original's.
# It is also within the first fraction of the distance to the nearest twentieth of the images,
# or, as among the many frames of a still video, within the second of the median distance.
STANDS_OUT = (0.03, 0.002)
SAME_DETAIL = 0.8  # In most of their small squares, the two correlate at least this well.
COMPARED_SIDE, SQUARE, FLAT = 128, 8, 2.0  # In pixels, pixels and grey levels.
TURNS = list(itertools.product(range(4), (False, True)))  # Quarter turns, and whether mirrored.
PATCH = 32  # The side of the part of an image whose fine detail a sketch keeps, in pixels.
# A sketch is enough of an image to know its copies once the image itself is gone. Its layout is
# part of the stored format.
SKETCH = np.dtype(
    [
        ("hash", "<u8"),
        ("thumbnail", "u1", (*THUMBNAIL.size, 3)),
        ("side", "u1"),  # The image's shorter side, up to COMPARED_SIDE.
        ("corner", "u1", 2),  # The patch's left and top, in the image squashed to that side.
        ("patch", "u1", (PATCH, PATCH)),
    ]
)


def components(count: int, links: Iterable[tuple[int, int]]) -> np.ndarray:
    """Numbers the groups that these links between rows make."""
    from scipy.sparse import coo_array, csgraph

    rows, others = np.array(list(links), int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(rows)), (rows, others)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def links_of(keys: np.ndarray, blank: object = None) -> list[tuple[int, int]]:
    """Links each row to the first that has its key. A `blank` key links nothing."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    rows = np.flatnonzero((firsts[inverse] != np.arange(len(keys))) & (keys != blank))
    return list(zip(rows.tolist(), firsts[inverse][rows].tolist(), strict=True))


def copy_links(examples: Examples) -> list[tuple[int, int]]:
    """Gives pairs of rows that are copies of one another."""
    found = summaries(examples)
    hashes, distinct = np.unique(found["hash"], return_index=True)
    distinct = distinct[hashes != UNREADABLE]

    def compute() -> dict[str, np.ndarray]:
        def is_copy(pair: tuple[int, int, int]) -> bool:
            one, other = (grey(examples, distinct[row]) for row in pair[:2])
            return same_detail(one, Image.fromarray(_turned(np.asarray(other), *TURNS[pair[2]])))

        pairs = _look_alike(found["thumbnail"][distinct])
        kept = itertools.compress(pairs, on_all_cores(is_copy, pairs))
        return {"pairs": np.array([pair[:2] for pair in kept], int).reshape(-1, 2)}

    key = digest("copies", DECODER, hashes, SAME_LOOK, STANDS_OUT, SAME_DETAIL)
    pairs = distinct[cached_arrays(key, compute)["pairs"]].tolist()
    return links_of(found["hash"], UNREADABLE) + [(one, other) for one, other in pairs]


def sketches_of(examples: Examples) -> np.ndarray:
    """Returns a SKETCH of each different image that can be read."""
    found = summaries(examples)
    hashes, rows = np.unique(found["hash"], return_index=True)
    rows = rows[hashes != UNREADABLE]
    if not len(rows):
        return np.zeros(0, SKETCH)

    def compute(new: np.ndarray) -> np.ndarray:
        sketches = np.zeros(len(new), SKETCH)
        sketches["hash"] = found["hash"][rows[new]]
        sketches["thumbnail"] = found["thumbnail"][rows[new]]
        patches = examples.take(rows[new]).to_compare(side=2 * COMPARED_SIDE).read_each(_patch_of)
        options = {"total": len(new), "desc": "Sketching", "unit": " images", "leave": False}
        for sketch, patch in zip(sketches, progress_bar(patches, delay=1, **options), strict=True):
            if not isinstance(patch, UnreadableImage):
                sketch["side"], sketch["corner"], sketch["patch"] = patch
        return sketches

    return cached_rows(digest("sketches", DECODER, SKETCH), found["hash"][rows], compute)


def _patch_of(image: Image.Image) -> tuple[int, tuple[int, int], np.ndarray]:
    """Returns a sketch's `side`, `corner` and `patch`: the part with the most contrast."""
    side = min(COMPARED_SIDE, *image.size)
    squashed = max(side, PATCH)
    pixels = np.asarray(image.convert("L").resize((squashed, squashed), Image.Resampling.BICUBIC))
    starts = range(0, squashed - PATCH + 1, PATCH)
    patches = {
        (left, top): pixels[top : top + PATCH, left : left + PATCH]
        for left, top in itertools.product(starts, starts)
    }
    corner = max(patches, key=lambda corner: patches[corner].std())
    return side, corner, patches[corner]


def copies_among(examples: Examples, sketches: np.ndarray) -> np.ndarray:
    """Says which images are copies of one of the sketched images."""
    found = summaries(examples)
    readable = np.flatnonzero(found["hash"] != UNREADABLE)
    thumbnails = np.concatenate([sketches["thumbnail"], found["thumbnail"][readable]])
    candidates = [
        (original, readable[other - len(sketches)], turn)
        for original, other, turn in _look_alike(thumbnails, originals=len(sketches))
    ]

    def is_copy(candidate: tuple[int, int, int]) -> bool:
        original, row, turn = candidate
        image = Image.fromarray(_turned(np.asarray(grey(examples, row)), *TURNS[turn]))
        return _has_patch(image, sketches[original])

    copies = itertools.compress(candidates, on_all_cores(is_copy, candidates))
    return np.isin(np.arange(len(examples)), [row for _, row, _ in copies])


def _has_patch(image: Image.Image, sketch: np.void) -> bool:
    """Compares a sketch's patch with the same part of an image, at the coarser resolution."""
    side = int(sketch["side"])
    squashed = max(side, PATCH)
    left, top = sketch["corner"].tolist()
    width, height = image.size
    box = np.array([left, top, left + PATCH, top + PATCH]) * [width, height, width, height]
    size = max(1, round(PATCH * min(side, width, height) / squashed))
    part = image.resize((size, size), Image.Resampling.BICUBIC, tuple(box / squashed))
    return same_detail(Image.fromarray(sketch["patch"]), part)


def _turned(pixels: np.ndarray, turns: int, mirrored: bool, axis: int = 0) -> np.ndarray:
    pixels = np.rot90(pixels, turns, (axis, axis + 1))
    return np.flip(pixels, axis + 1) if mirrored else pixels


def looks(thumbnails: np.ndarray) -> np.ndarray:
    """Gives thumbnails as vectors of unit length: their pattern, and a little of their colour."""
    mean = thumbnails.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    return unit(np.c_[(thumbnails - mean).reshape(len(mean), -1), (mean[:, 0, 0] - 128) / 16])


def _look_alike(thumbnails: np.ndarray, originals: int = 0) -> list[tuple[int, int, int]]:
    """Returns (row, other row, the index of the turn that makes the other's thumbnail the same).

    With `originals`, each pair joins one of so many first rows and one of the later rows.
    """
    from scipy.fft import dctn

    if len(thumbnails) <= max(1, originals):
        return []
    pixels = thumbnails.astype(np.float32)

    # The sizes of the lowest frequencies are the same however an image is turned or mirrored.
    sizes = np.abs(dctn(pixels, axes=(1, 2), norm="ortho")[:, :6, :6])
    sizes[:, 0, 0] /= 16
    invariant = unit((sizes + sizes.swapaxes(1, 2))[:, *np.triu_indices(6)].reshape(len(sizes), -1))
    if originals:
        cosines, nearest_rows = nearest(invariant[originals:], invariant[:originals], 3)
        is_near = cosines > 1 - SAME_LOOK
        rows = nearest_rows[is_near]
        others = originals + np.nonzero(is_near)[0]
    else:
        rows, others = _nearest_few(invariant)
    if not len(rows):
        return []

    plain, sample = looks(pixels), slice(None, None, len(pixels) // 400 + 1)
    usual = np.sort(1 - plain @ plain[sample].T, axis=1)
    near, median = (
        usual[:, min(usual.shape[1] - 1, max(5, usual.shape[1] // 20))],
        usual[:, usual.shape[1] // 2],
    )
    allowed = np.clip(np.maximum(STANDS_OUT[0] * near, STANDS_OUT[1] * median), 1e-6, SAME_LOOK)
    distances = np.stack(
        [1 - (plain[rows] * looks(_turned(pixels[others], *turn, 1))).sum(1) for turn in TURNS]
    )
    kept = distances.min(axis=0) <= np.minimum(allowed[rows], allowed[others])
    return list(
        zip(*(x[kept].tolist() for x in (rows, others, distances.argmin(axis=0))), strict=True)
    )


def _nearest_few(vectors: np.ndarray) -> np.ndarray:
    """Gives [2, pairs]: each row with its three nearest, where they are near enough to matter."""
    pairs, step = [], max(1, BLOCK // len(vectors))
    for start in range(0, len(vectors), step):
        cosines = vectors[start : start + step] @ vectors.T
        rows = np.arange(len(cosines))
        cosines[rows, start + rows] = -1
        for _ in range(3):
            best = cosines.argmax(axis=1)
            pairs.append(np.c_[start + rows, best][cosines[rows, best] > 1 - SAME_LOOK])
            cosines[rows, best] = -1
    return np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0).T


def grey(examples: Examples, row: int) -> Image.Image:
    reduced = examples.to_compare(side=2 * COMPARED_SIDE)
    return reduced.read(examples.ids[row]).convert("L")


def same_detail(one: Image.Image, other: Image.Image) -> bool:
    """Compares two images of the same view square by square, at the size of the smaller."""
    side = min(COMPARED_SIDE, *one.size, *other.size)
    square = min(side, SQUARE)
    count = side // square

    def squares(image: Image.Image) -> np.ndarray:
        pixels = np.asarray(
            image.resize((count * square,) * 2, Image.Resampling.BICUBIC), np.float32
        )
        cut = pixels.reshape(count, square, count, square).swapaxes(1, 2).reshape(count**2, -1)
        return cut - cut.mean(axis=1, keepdims=True)

    first, second = squares(one), squares(other)
    detailed = np.maximum(first.std(axis=1), second.std(axis=1)) > FLAT
    correlations = (unit(first) * unit(second)).sum(axis=1)[detailed]
    return bool(detailed.any() and np.median(correlations) > SAME_DETAIL)


def overlapping(examples: Examples, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Keeps the pairs of rows whose pixels show that they are crops or frames of one view."""

    def middle(image: Image.Image) -> Image.Image:
        left, top = image.width // 10, image.height // 10
        return image.crop((left, top, image.width - left, image.height - top))

    def overlap(pair: tuple[int, int]) -> bool:
        one, other = (grey(examples, row) for row in pair)
        return is_crop(middle(one), other) or is_crop(middle(other), one)

    def compute(indices: np.ndarray) -> np.ndarray:
        chosen = [pairs[index] for index in indices]
        progress = progress_bar(chosen, desc="Comparing", unit=" pairs", leave=False, delay=1)
        return np.array([overlap(pair) for pair in progress], bool)

    hashes = summaries(examples)["hash"]
    pairs = [pair for pair in pairs if UNREADABLE not in hashes[list(pair)]]
    ids = np.array([hash_of(hashes[list(pair)].tobytes()) for pair in pairs], np.uint64)
    key = digest("overlaps", DECODER, SAME_LOOK, SAME_DETAIL)
    return list(itertools.compress(pairs, cached_rows(key, ids, compute))) if pairs else []


def is_crop(part: Image.Image, whole: Image.Image) -> bool:
    """Says whether one image is most of the other, by searching for the box it was cut from."""
    from scipy.optimize import minimize

    def cut(image: Image.Image, margins: np.ndarray, size: tuple[int, int]) -> Image.Image:
        left, top, right, bottom = np.minimum(np.abs(margins), 0.45) * (*image.size, *image.size)
        box = left, top, image.width - right, image.height - bottom
        return image.resize(size, Image.Resampling.BILINEAR, box)

    def error(margins: np.ndarray, small: Image.Image, wanted: np.ndarray) -> float:
        found = np.asarray(cut(small, margins, wanted.shape), np.float32)
        return float(np.mean((found - wanted) ** 2) / (wanted.var() + 1))

    margins = np.full(4, 0.05)
    for side, step in ((12, 0.1), (24, 0.03), (64, 0.01)):  # From coarse to fine.
        images = (
            whole.resize((3 * side,) * 2),
            np.asarray(cut(part, np.zeros(4), (side, side)), np.float32),
        )
        options = {"initial_simplex": margins + step * np.eye(5, 4, -1), "xatol": step / 50}
        best = minimize(error, margins, images, method="Nelder-Mead", options=options)
        margins = np.abs(best.x)
    return best.fun < SAME_LOOK and same_detail(part, cut(whole, margins, part.size))
