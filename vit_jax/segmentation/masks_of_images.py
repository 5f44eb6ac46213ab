"""From a segmenter's logits to masks at each image's own size, in tiles where it is far larger."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage, Bands
from vit_jax.data.examples import Source
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.threads import on_all_cores
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError, progress_bar
from vit_jax.segmentation.masks import read_values
from vit_jax.segmentation.task import Confusion, Segmentation

FAR_LARGER = 2  # An image with over this many times the largest training image's area is tiled.
# Tiles overlap by this fraction of their side. A pixel gets its class from the tile whose edge is
# farthest from it.
OVERLAP = 0.25
AT_ONCE = 8  # The least number of tiles that the model is given together.


@dataclasses.dataclass(frozen=True)
class MaskPrediction:
    mask: np.ndarray  # uint8 [rows, columns]: each pixel's index into the model's `class_names`.
    labels: list[str]  # The classes in the mask, with the largest first.
    fractions: list[float]  # How much of the image each of those classes covers.

    @classmethod
    def of(cls, mask: np.ndarray, names: list[str]) -> "MaskPrediction":
        fractions = np.array(Image.fromarray(mask).histogram()) / mask.size
        order = np.argsort(-fractions, kind="stable")[: np.count_nonzero(fractions)]
        return cls(mask, [names[n] for n in order], fractions[order].tolist())


@dataclasses.dataclass(frozen=True)
class _Span:
    """What a tile covers along one axis, and the part of the mask that is taken from it."""

    seen: slice
    kept: slice

    @property
    def inner(self) -> slice:
        return slice(self.kept.start - self.seen.start, self.kept.stop - self.seen.start)


def _spans(length: int, tile: int) -> list[_Span]:
    tile = min(tile, length)
    count = math.ceil((length - tile) / (tile * (1 - OVERLAP))) + 1
    starts = np.linspace(0, length - tile, count).round().astype(int).tolist()
    borders = [0, *((a + b + tile) // 2 for a, b in itertools.pairwise(starts)), length]
    return [_Span(slice(x, x + tile), slice(*borders[n : n + 2])) for n, x in enumerate(starts)]


def _is_far_larger(task: Segmentation, rows: int, columns: int) -> bool:
    return rows * columns > FAR_LARGER * task.largest


def segment(model: Classifier, images: Iterable[AnyImage]) -> Iterator[np.ndarray]:
    """Yields each image's mask. Tiles have the size of the training images, and so their scale."""
    task: Any = model.task

    def tiles() -> Iterator[tuple[np.ndarray, _Span, _Span, np.ndarray]]:
        for image in images:
            mask = np.empty(size := image.size[::-1], np.uint8)
            spans = list(map(_spans, size, task.tile if _is_far_larger(task, *size) else size))
            options = {"desc": "Tiles", "leave": False, "delay": 3}
            for down, across in progress_bar(list(itertools.product(*spans)), **options):
                yield mask, down, across, model.preprocessing.fit(_cut(image, down, across))

    waiting = tiles()
    while some := list(itertools.islice(waiting, max(AT_ONCE, model.batch_size))):
        outputs = model.outputs(np.stack([pixels for *_, pixels in some]))
        for (mask, down, across, _), logits in zip(some, outputs, strict=True):
            found = task.as_mask(logits, mask[down.seen, across.seen].shape)
            mask[down.kept, across.kept] = found[down.inner, across.inner]
            if (down.kept.stop, across.kept.stop) == mask.shape:
                yield mask


def _cut(image: AnyImage, down: _Span, across: _Span) -> AnyImage:
    if isinstance(image, Bands):
        return dataclasses.replace(image, values=image.values[down.seen, across.seen])
    return image.crop((across.seen.start, down.seen.start, across.seen.stop, down.seen.stop))


def whole_image(split: ImageSplit, row: int) -> AnyImage:
    return split.open(row, dataclasses.replace(split.examples.reading, side=0))[1]


def assess(model: Classifier, split: ImageSplit) -> dict[str, Any]:
    """Scores the very masks that `predict` would write."""
    task: Any = model.task
    check_masks(task, split, whole=False)
    rows = progress_bar(range(len(split)), desc="Evaluating", leave=False, delay=3)
    masks = segment(model, (whole_image(split, row) for row in rows))
    pairs = ((task.mask(split.label(row)), mask) for row, mask in enumerate(masks))
    confusion = Confusion.of(pairs, task)
    return confusion.scores() | confusion.details(split.examples.ids)


def check_masks(task: Segmentation, split: ImageSplit, *, whole: bool) -> None:
    """Refuses a mask that does not fit its image. With `whole`, no image may need tiles."""

    def check(row: int) -> None:
        path = split.label(row)
        name = split.examples.ids[row]
        rows, columns = task.mask(path).shape
        # A large JPEG has only been decoded at a smaller scale.
        is_same = tuple(split.sizes()[row]) == (columns, rows)
        if not is_same and (size := whole_image(split, row).size) != (columns, rows):
            raise InputError(
                f"The mask {path} is {columns} wide and {rows} high, and its image {name} is "
                f"{size[0]} by {size[1]}, once upright. Make them the same size."
            )
        if whole and _is_far_larger(task, rows, columns):
            raise InputError(
                f"{name} is far larger than any training image. Cut the held-out images to the "
                "size of those, or leave them out, and score them afterwards with evaluate --data."
            )

    list(on_all_cores(check, range(len(split))))


def usual_aspect(source: Source) -> float:
    """Returns the median of the training masks' columns for each row, from a sample of them."""
    examples = source.get("train") or next(iter(source.values()))
    few = examples.spread(16)
    shapes = [read_values(few.label(row), by_colour=False)[0].shape for row in range(len(few))]
    return float(np.median([columns / rows for rows, columns in shapes]))
