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
# A copy's thumbnail must also stand out. It is within one of these fractions of the distance to the
# nearest twentieth of the images or, for the many frames of a still video, of the median distance.
OF_NEAR_DISTANCE = 0.03
OF_MEDIAN_DISTANCE = 0.002
SAME_DETAIL = 0.8  # In most of their small squares, an image and its copy correlate this well.
COMPARED_SIDE = 128  # Images are compared at up to this many pixels a side,
SQUARE = 8  # in squares of this many pixels a side.
FLAT = 2.0  # A square whose grey levels have a smaller standard deviation has no detail.
CANDIDATES = 3  # How many of an image's nearest thumbnails may be its copies.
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
    _, groups = csgraph.connected_components(graph, directed=False)
    return groups


def links_of(keys: np.ndarray, blank: object = None) -> list[tuple[int, int]]:
    """Links each row to the first that has its key. A `blank` key links nothing."""
    _, firsts, key_of = np.unique(keys, return_index=True, return_inverse=True)
    first_rows = firsts[key_of]
    is_repeat = first_rows != np.arange(len(keys))
    rows = np.flatnonzero(is_repeat & (keys != blank))
    return list(zip(rows.tolist(), first_rows[rows].tolist(), strict=True))


def copy_links(examples: Examples) -> list[tuple[int, int]]:
    """Returns the pairs of rows that are copies of one another."""
    found = summaries(examples)
    hashes, distinct = np.unique(found["hash"], return_index=True)
    distinct = distinct[hashes != UNREADABLE]

    def is_copy(candidate: tuple[int, int, int]) -> bool:
        one, other, turn = candidate
        turned = _turned_image(grey(examples, distinct[other]), turn)
        return same_detail(grey(examples, distinct[one]), turned)

    def compute() -> dict[str, np.ndarray]:
        candidates = _look_alike(found["thumbnail"][distinct])
        copies = itertools.compress(candidates, on_all_cores(is_copy, candidates))
        return {"pairs": np.array([(one, other) for one, other, _ in copies], int).reshape(-1, 2)}

    thresholds = (SAME_LOOK, OF_NEAR_DISTANCE, OF_MEDIAN_DISTANCE, SAME_DETAIL)
    cached = cached_arrays(digest("copies", DECODER, hashes, thresholds), compute)
    inexact = [(one, other) for one, other in distinct[cached["pairs"]].tolist()]
    return links_of(found["hash"], UNREADABLE) + inexact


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
        image = _turned_image(grey(examples, row), turn)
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


def _turned_image(image: Image.Image, turn: int) -> Image.Image:
    """Turns an image in the way that has this index in TURNS."""
    return Image.fromarray(_turned(np.asarray(image), *TURNS[turn]))


def looks(thumbnails: np.ndarray) -> np.ndarray:
    """Returns thumbnails as vectors of unit length: their pattern, and a little of their colour."""
    mean = thumbnails.mean(axis=(1, 2), keepdims=True, dtype=np.float32)
    pattern = (thumbnails - mean).reshape(len(mean), -1)
    colour = (mean[:, 0, 0] - 128) / 16
    return unit(np.c_[pattern, colour])


def _look_alike(thumbnails: np.ndarray, originals: int = 0) -> list[tuple[int, int, int]]:
    """Returns (row, other row, the index of the turn that makes the other's thumbnail the same).

    With `originals`, each pair joins one of so many first rows and one of the later rows.
    """
    if len(thumbnails) <= max(1, originals):
        return []
    pixels = thumbnails.astype(np.float32)
    spectra = _spectra(pixels)
    if originals:
        cosines, nearest_rows = nearest(spectra[originals:], spectra[:originals], CANDIDATES)
        is_near = cosines > 1 - SAME_LOOK
        rows = nearest_rows[is_near]
        others = originals + np.nonzero(is_near)[0]
    else:
        rows, others = _near_pairs(spectra)
    if not len(rows):
        return []

    vectors = looks(pixels)
    distances = np.empty((len(TURNS), len(rows)), np.float32)
    for index, turn in enumerate(TURNS):
        turned = looks(_turned(pixels[others], *turn, axis=1))
        distances[index] = 1 - (vectors[rows] * turned).sum(axis=1)
    allowed = _allowed_distances(vectors)
    kept = distances.min(axis=0) <= np.minimum(allowed[rows], allowed[others])
    best_turns = distances.argmin(axis=0)
    return [
        (row, other, turn) for row, other, turn in np.c_[rows, others, best_turns][kept].tolist()
    ]


def _spectra(pixels: np.ndarray) -> np.ndarray:
    """Returns the sizes of each thumbnail's lowest frequencies, which no turn or mirror changes."""
    from scipy.fft import dctn

    lowest = 6
    sizes = np.abs(dctn(pixels, axes=(1, 2), norm="ortho")[:, :lowest, :lowest])
    sizes[:, 0, 0] /= 16  # The mean colour would outweigh the pattern.
    symmetric = sizes + sizes.swapaxes(1, 2)  # A quarter turn swaps the two axes.
    return unit(symmetric[:, *np.triu_indices(lowest)].reshape(len(sizes), -1))


def _allowed_distances(vectors: np.ndarray) -> np.ndarray:
    """Returns how far from each thumbnail its copy's may be, given how far the others are."""
    sample = vectors[:: len(vectors) // 400 + 1]
    distances = np.sort(1 - vectors @ sample.T, axis=1)
    near_rank = min(len(sample) - 1, max(5, len(sample) // 20))
    near = distances[:, near_rank]
    median = distances[:, len(sample) // 2]
    allowed = np.maximum(OF_NEAR_DISTANCE * near, OF_MEDIAN_DISTANCE * median)
    return np.clip(allowed, 1e-6, SAME_LOOK)


def _near_pairs(vectors: np.ndarray) -> np.ndarray:
    """Returns [2, pairs]: each row with those of its nearest rows that are within SAME_LOOK."""
    pairs = []
    rows_at_once = max(1, BLOCK // len(vectors))
    for start in range(0, len(vectors), rows_at_once):
        cosines = vectors[start : start + rows_at_once] @ vectors.T
        rows = np.arange(len(cosines))
        cosines[rows, start + rows] = -1  # No row is its own neighbour.
        for _ in range(CANDIDATES):
            best = cosines.argmax(axis=1)
            is_near = cosines[rows, best] > 1 - SAME_LOOK
            pairs.append(np.c_[start + rows, best][is_near])
            cosines[rows, best] = -1
    smaller_row_first = np.sort(np.concatenate(pairs), axis=1)
    return np.unique(smaller_row_first, axis=0).T


def grey(examples: Examples, row: int) -> Image.Image:
    """Reads one image in grey, at no more than the size that a comparison needs."""
    reduced = examples.to_compare(side=2 * COMPARED_SIDE)
    return reduced.read(examples.ids[row]).convert("L")


def same_detail(one: Image.Image, other: Image.Image) -> bool:
    """Compares two images of the same view square by square, at the size of the smaller."""
    side = min(COMPARED_SIDE, *one.size, *other.size)
    square = min(side, SQUARE)
    count = side // square

    def squares(image: Image.Image) -> np.ndarray:
        """Returns [squares, pixels], each square less its mean."""
        resized = image.resize((count * square, count * square), Image.Resampling.BICUBIC)
        grid = np.asarray(resized, np.float32).reshape(count, square, count, square)
        cut = grid.swapaxes(1, 2).reshape(count**2, -1)
        return cut - cut.mean(axis=1, keepdims=True)

    first = squares(one)
    second = squares(other)
    has_detail = np.maximum(first.std(axis=1), second.std(axis=1)) > FLAT
    if not has_detail.any():
        return False
    correlations = (unit(first) * unit(second)).sum(axis=1)
    return bool(np.median(correlations[has_detail]) > SAME_DETAIL)


def overlapping(examples: Examples, pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Keeps the pairs of rows whose pixels show that they are crops or frames of one view."""

    def middle(image: Image.Image) -> Image.Image:
        left = image.width // 10
        top = image.height // 10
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

    def error(margins: np.ndarray, image: Image.Image, wanted: np.ndarray) -> float:
        found = np.asarray(_cut(image, margins, wanted.shape), np.float32)
        return float(np.mean((found - wanted) ** 2) / (wanted.var() + 1))

    margins = np.full(4, 0.05)
    for side, step in ((12, 0.1), (24, 0.03), (64, 0.01)):  # From coarse to fine.
        small_whole = whole.resize((3 * side, 3 * side))
        wanted = np.asarray(part.resize((side, side), Image.Resampling.BILINEAR), np.float32)
        simplex = margins + step * np.eye(5, 4, -1)  # The start, and a step along each margin.
        options = {"initial_simplex": simplex, "xatol": step / 50}
        best = minimize(error, margins, (small_whole, wanted), "Nelder-Mead", options=options)
        margins = np.abs(best.x)
    return best.fun < SAME_LOOK and same_detail(part, _cut(whole, margins, part.size))


def _cut(image: Image.Image, margins: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Cuts fractions off an image's left, top, right and bottom, and resizes the rest."""
    left, top, right, bottom = np.minimum(np.abs(margins), 0.45) * (*image.size, *image.size)
    box = (left, top, image.width - right, image.height - bottom)
    return image.resize(size, Image.Resampling.BILINEAR, box)
