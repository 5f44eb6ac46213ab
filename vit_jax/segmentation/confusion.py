"""Scores masks: one confusion matrix of pixels for a whole split, and counts of images."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from vit_jax.segmentation.masks import IGNORED
from vit_jax.segmentation.meaning import Meaning

WORST_KEPT = 12


@dataclasses.dataclass
class Confusion:
    names: list[str]
    is_scored: np.ndarray  # False for a class that stands for "no label".
    matrix: np.ndarray  # [true, predicted]: pixels, at the masks' own size.
    # A score over all pixels hides the images in which a small thing is wrong altogether. So these
    # count images, for each class.
    images: np.ndarray  # The images that have the class.
    missed: np.ndarray  # Those of them in which none of its pixels is found.
    falsely_found: np.ndarray  # The images that lack the class, and are given it.
    image_mious: list[float]  # Each image's own mIoU, only to find the worst by.

    @classmethod
    def of(cls, pairs: Iterable[tuple[np.ndarray, np.ndarray]], meaning: Meaning) -> Self:
        """Counts pairs of a true and a predicted mask."""
        count = len(meaning.names)
        is_scored = np.isin(np.arange(count), list(meaning.indices.values()))
        images, missed, falsely_found = np.zeros((3, count), np.int64)
        matrix = np.zeros((count, count), np.int64)
        confusion = cls(meaning.names, is_scored, matrix, images, missed, falsely_found, [])
        for true, predicted in pairs:
            confusion._add(true, predicted)
        return confusion

    def scores(self) -> dict[str, float]:
        accuracy = float(self.matrix.trace() / max(self.matrix.sum(), 1))
        miou = _mean(self._ious(self.matrix)) if self.matrix.any() else 0.0
        return {"miou": miou, "pixel_accuracy": accuracy, "examples": len(self.image_mious)}

    def details(self, paths: Sequence[str]) -> dict[str, Any]:
        ious = self._ious(self.matrix)
        per_class = {
            self.names[index]: {
                "iou": iou,
                "pixels": int(self.matrix[index].sum()),
                "images": int(self.images[index]),
                "missed": int(self.missed[index]),
                "falsely_found": int(self.falsely_found[index]),
            }
            for index, iou in ious.items()
        }
        worst = np.argsort(self.image_mious, kind="stable")[:WORST_KEPT]
        return {
            "per_class": per_class,
            "confusion": self.matrix[np.ix_([*ious], [*ious])].tolist(),
            "worst_images": [{"path": paths[row], "miou": self.image_mious[row]} for row in worst],
        }

    def _add(self, true: np.ndarray, predicted: np.ndarray) -> None:
        count = len(self.names)
        is_counted = (true != IGNORED) & (predicted < count)  # A pixel without data has no class.
        cells = (true.astype(np.int32) * count + predicted)[is_counted]
        matrix = np.bincount(cells, minlength=count**2).reshape(count, count)
        is_there = matrix.any(axis=1)
        self.matrix += matrix
        self.images += is_there
        self.missed += is_there & (matrix.diagonal() == 0)
        self.falsely_found += ~is_there & matrix.any(axis=0)
        self.image_mious.append(_mean(self._ious(matrix)))

    def _ious(self, matrix: np.ndarray) -> dict[int, float]:
        """Returns the IoU of each class that some pixel has or is given."""
        unions = matrix.sum(axis=0) + matrix.sum(axis=1) - matrix.diagonal()
        indices = np.flatnonzero((unions > 0) & self.is_scored).tolist()
        return {index: float(matrix[index, index] / unions[index]) for index in indices}


def _mean(ious: dict[int, float]) -> float:
    return float(np.mean(list(ious.values()))) if ious else 1.0
