"""From a segmenter's logits to masks at each image's own size, in tiles where it is far larger."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from vit_jax.data.bands import AnyImage, Bands
from vit_jax.data.image_split import ImageSplit
from vit_jax.messages import UnreadableImage, progress_bar
from vit_jax.segmentation.maps import NO_CLASS, is_map, pixel_metres
from vit_jax.segmentation.task import Segmentation

if TYPE_CHECKING:
    from vit_jax.segmentation.model import SegmentationModel

FAR_LARGER = 2  # An image is far larger if it has so many times the largest training image's area.
MIN_TILE = 16  # In pixels.
# Tiles overlap by this fraction of their side. A pixel gets its class from the tile whose edge is
# farthest from it.
OVERLAP = 0.25
AT_ONCE = 8  # The least number of tiles that the model is given together.


@dataclasses.dataclass(frozen=True)
class MaskPrediction:
    mask: np.ndarray  # uint8 [rows, columns]: indices into `class_names`, or 255 without data.
    labels: list[str]  # The classes in the mask, with the largest first.
    fractions: list[float]  # How much of the pixels that have data each of those classes covers.

    @classmethod
    def of(cls, mask: np.ndarray, names: list[str]) -> "MaskPrediction":
        pixels = np.array(Image.fromarray(mask).histogram()[: len(names)])
        fractions = pixels / max(pixels.sum(), 1)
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


class _Tile(NamedTuple):
    pixels: np.ndarray  # At the model's size.
    down: _Span
    across: _Span
    mask: np.ndarray  # The whole image's, which its tiles fill in.
    missing: np.ndarray | None  # The whole image's pixels that have no data.


def _spans(length: int, tile: int) -> list[_Span]:
    tile = min(tile, length)
    count = math.ceil((length - tile) / (tile * (1 - OVERLAP))) + 1
    starts = np.linspace(0, length - tile, count).round().astype(int).tolist()
    borders = [0, *((a + b + tile) // 2 for a, b in itertools.pairwise(starts)), length]
    return [_Span(slice(x, x + tile), slice(*borders[n : n + 2])) for n, x in enumerate(starts)]


def is_far_larger(task: Segmentation, rows: int, columns: int) -> bool:
    return rows * columns > FAR_LARGER * task.largest


def tile_size(task: Segmentation, image: AnyImage, large: str) -> tuple[int, int]:
    """Returns the rows and columns that the model sees at once. `large` is the flag `--large`.

    A far larger image may be the same view from a better camera, which must be resized whole, or a
    mosaic of many views, which must be cut into tiles. Its pixels do not say which.
    """
    columns, rows = image.size
    if large == "whole" or not is_far_larger(task, rows, columns):
        return rows, columns
    if large == "tiles" or is_map(image) or task.pixel_metres:
        # A tile covers as much ground as a training image did, if both scales are known.
        metres = pixel_metres(image)
        scale = task.pixel_metres / metres if task.pixel_metres and metres else 1.0
        least = min(MIN_TILE, *task.tile)
        tile_rows, tile_columns = (max(round(side * scale), least) for side in task.tile)
        is_one_tile = rows * columns <= FAR_LARGER * task.largest * scale**2
        return (rows, columns) if is_one_tile else (tile_rows, tile_columns)
    if task.has_many_sizes:  # The model learned from images of any size, each resized whole.
        return rows, columns
    raise UnreadableImage(
        f"at {columns}x{rows} pixels, it is far larger than the training images, which have about "
        f"{task.tile[1]}x{task.tile[0]}. If it shows the same kind of view in more detail, add "
        "--large=whole. If it shows a wider area at the same scale, as a mosaic or a slide does, "
        "add --large=tiles (from Python, load's large=)"
    )


def segment(model: "SegmentationModel", images: Iterable[AnyImage]) -> Iterator[np.ndarray]:
    """Yields each image's mask, in which a pixel that has no data gets NO_CLASS."""
    task = model.task

    def tiles() -> Iterator[_Tile]:
        for image in images:
            mask = np.empty(image.size[::-1], np.uint8)
            spans = map(_spans, mask.shape, tile_size(task, image, model.large))
            options = {"desc": "Tiles", "leave": False, "delay": 3}
            for down, across in progress_bar(list(itertools.product(*spans)), **options):
                pixels = model.preprocessing.fit(_cut(image, down, across))
                yield _Tile(pixels, down, across, mask, image.info.get("missing"))

    waiting = tiles()
    while some := list(itertools.islice(waiting, max(AT_ONCE, model.batch_size))):
        outputs = model.outputs(np.stack([tile.pixels for tile in some]))
        for (_, down, across, mask, missing), logits in zip(some, outputs, strict=True):
            found = task.as_mask(logits, mask[down.seen, across.seen].shape)
            mask[down.kept, across.kept] = found[down.inner, across.inner]
            is_last_tile = (down.kept.stop, across.kept.stop) == mask.shape
            if is_last_tile and missing is not None:
                mask[missing] = NO_CLASS
            if is_last_tile:
                yield mask


def _cut(image: AnyImage, down: _Span, across: _Span) -> AnyImage:
    if isinstance(image, Bands):
        return dataclasses.replace(image, values=image.values[down.seen, across.seen])
    return image.crop((across.seen.start, down.seen.start, across.seen.stop, down.seen.stop))


def whole_image(split: ImageSplit, row: int) -> AnyImage:
    return split.open(row, dataclasses.replace(split.examples.reading, side=0))[1]
