"""Semantic segmentation: a class for each pixel. An image's label is the path of its mask.

The score is the mean over the classes of the intersection over union (IoU): the overlap of the true
and the predicted region, divided by their union.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average
from ml_collections import ConfigDict
from PIL import Image

from vit_jax.config.keys import changed
from vit_jax.datasets.sources import is_loose
from vit_jax.messages import InputError
from vit_jax.segmentation.augment import MaskAugmentation
from vit_jax.segmentation.masks import (
    IGNORED,
    Legend,
    Survey,
    classes_of,
    has_colours,
    read_legend,
    read_mask,
)
from vit_jax.segmentation.segmenter import Segmenter
from vit_jax.tasks.task import Metrics, Task

WORST_KEPT = 12


class Segmentation(Task):
    main_score = "miou"
    maximize = True
    labels = "masks"
    finished = "probabilities"
    slow_to_score = True
    augmentation = MaskAugmentation
    resize = "squash"  # A mask covers the whole image, so none of it may be cut off.
    # The mIoU counts all classes alike, so the loss weighs each by its rarity, to this power.
    balance: float = 0.35
    limits: ClassVar = {"balance": (0, 1)}

    def __init__(self, legend: Legend = (), ignore_index: int = -1, **attributes: Any) -> None:  # type: ignore[assignment]
        super().__init__(**attributes)
        self.legend = list(legend)
        self.ignore_index = ignore_index

    @classmethod
    def from_config(cls, config: ConfigDict, **attributes: Any) -> Self:
        keys = ("augment.mixup", "augment.cutmix", "train.image_sizes", "data.crop_", "data.resize")
        if unfit := [key for key in changed(config, *keys) if key != "data.resize=squash"]:
            raise InputError(f"{', '.join(unfit)} does not work with masks. Leave it out.")
        source = config.data.source
        legend = read_legend(Path(source)) if is_loose(source) else []
        return cls(**attributes, legend=legend, ignore_index=config.data.ignore_index)

    def wrap_backbone(self, backbone: nn.Module) -> nn.Module:
        return Segmenter(backbone, len(self.names))

    def study(self, labels: list[str]) -> None:
        survey = Survey.of(labels, by_colour=has_colours(self.legend))
        self.names, self.indices = classes_of(survey, self.legend, self.ignore_index)
        self.palette = survey.palette
        classes = np.array([self.indices[value] for value in survey.pixels]) - IGNORED
        pixels = np.bincount(classes, list(survey.pixels.values()), len(self.names) + 1)[1:]
        self.weights = (np.maximum(pixels / pixels.sum(), 1e-4) ** -self.balance).astype("f")
        # A far larger image than these is cut into tiles of their usual size.
        self.tile = np.median(survey.sizes, axis=0).astype(int).tolist()
        self.largest = int(survey.sizes.prod(axis=1).max())

    def mask(self, label: str) -> np.ndarray:
        return read_mask(label, self.indices, self.palette)

    def targets(self, labels: list[str]) -> np.ndarray:
        return np.stack([self.mask(label) for label in labels])

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        """Each mask is cut and resized as its image was, with no blending."""
        batch = {
            n: np.stack([x[n] for x in examples])
            for n in ("pixels", "features")
            if n in examples[0]
        }
        masks = []
        for example in examples:
            mask = Image.fromarray(self.mask(example["label"]).astype(np.int32))
            box = np.multiply(example.get("part", (0, 0, 1, 1)), mask.size * 2)
            rows, columns = example.get("size") or example["pixels"].shape[:2]
            masks.append(mask.resize((columns, rows), Image.Resampling.NEAREST, tuple(box)))
        return batch | {"targets": np.array(masks, np.int16)}

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns a value for each pixel. `targets` are one-hot, or zeros for no label."""
        return {"loss": -(targets * jax.nn.log_softmax(outputs)).sum(axis=-1)}

    def metrics(self, outputs: Any, batch: dict[str, Any]) -> Metrics:
        """Training compares each logit with the mask's pixel in the middle of its cell."""
        mask = jax.image.resize(batch["targets"], outputs.shape[:3], "nearest")
        mask = jnp.where(batch["example_mask"][:, None, None], mask, IGNORED)
        true = jax.nn.one_hot(mask, len(self.names))
        given = jax.nn.one_hot(outputs.argmax(-1), len(self.names)) * (mask != IGNORED)[..., None]
        weights = true @ self.weights
        total = (self.loss(outputs, true)["loss"] * weights).sum()
        both = (true * given).sum(axis=(0, 1, 2))
        either = jnp.maximum(true, given).sum(axis=(0, 1, 2))
        return {"loss": Average(total, weights.sum() + 1e-6), "miou": Average(both, either)}

    def summarize(self, totals: Metrics) -> dict[str, float]:
        both = np.asarray(totals["miou"].total)
        either = np.asarray(totals["miou"].count)
        scores = super().summarize({n: x for n, x in totals.items() if n not in ("loss", "miou")})
        if either.any():
            scores["miou"] = float((both[either > 0] / either[either > 0]).mean())
        return scores

    def finish(self, outputs: Any) -> Any:
        return jax.nn.softmax(outputs)

    def as_mask(self, logits: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Enlarges one image's probabilities to (rows, columns), and picks each pixel's class."""
        mask = np.zeros(size, np.uint8)
        best = np.zeros(size, np.float32)
        planes = np.ascontiguousarray(np.moveaxis(np.asarray(self.finish(logits)), -1, 0))
        for number, plane in enumerate(planes):  # One at a time, however many classes there are.
            large = np.asarray(Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR))
            mask[large > best] = number
            best = np.maximum(best, large)
        return mask

    def score_split(self, outputs: Iterable[np.ndarray], split: Any) -> dict[str, float]:
        def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for row, logits in enumerate(x for batch in outputs for x in batch):
                true = self.mask(split.label(row))
                yield true, self.as_mask(logits, true.shape)

        return Confusion.of(pairs(), self).scores()


@dataclasses.dataclass(frozen=True)
class Confusion:
    """Counts of pixels at the masks' own size, in one matrix for a whole split."""

    matrix: np.ndarray  # [true, predicted]
    each: list[float]  # Each image's own mIoU, only to find the worst by.
    names: list[str]
    scored: np.ndarray  # False for a class that stands for "no label".

    @classmethod
    def of(cls, pairs: Iterable[tuple[np.ndarray, np.ndarray]], task: Segmentation) -> "Confusion":
        count = len(task.names)
        scored = np.isin(np.arange(count), list(task.indices.values()))
        found = cls(np.zeros((count, count), np.int64), [], task.names, scored)
        for true, predicted in pairs:
            cells = (true.astype(np.int32) * count + predicted)[true != IGNORED]
            matrix = np.bincount(cells, minlength=count**2).reshape(count, count)
            found.matrix[:] += matrix
            found.each.append(_mean(found._ious(matrix)))
        return found

    def _ious(self, matrix: np.ndarray) -> dict[int, float]:
        """A class that no pixel has or is given has no IoU."""
        either = matrix.sum(axis=0) + matrix.sum(axis=1) - matrix.diagonal()
        return {
            int(n): float(matrix[n, n] / either[n]) for n in np.flatnonzero(either * self.scored)
        }

    def scores(self) -> dict[str, float]:
        accuracy = float(self.matrix.trace() / max(self.matrix.sum(), 1))
        miou = _mean(self._ious(self.matrix)) if self.matrix.any() else 0.0
        return {"miou": miou, "pixel_accuracy": accuracy, "examples": len(self.each)}

    def details(self, paths: Sequence[str]) -> dict[str, Any]:
        ious = self._ious(self.matrix)
        worst = np.argsort(self.each, kind="stable")[:WORST_KEPT]
        return {
            "per_class": {
                self.names[n]: {"iou": iou, "pixels": int(self.matrix[n].sum())}
                for n, iou in ious.items()
            },
            "confusion": self.matrix[np.ix_([*ious], [*ious])].tolist(),
            "worst_images": [{"path": paths[row], "miou": self.each[row]} for row in worst],
        }


def _mean(ious: dict[int, float]) -> float:
    return float(np.mean(list(ious.values()))) if ious else 1.0
