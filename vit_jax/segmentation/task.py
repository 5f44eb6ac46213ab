"""Semantic segmentation: a class for each pixel. An image's label says where its mask is.

The score is the mean over the classes of the intersection over union (IoU): the overlap of the true
and the predicted region, divided by their union.
"""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average
from ml_collections import ConfigDict
from PIL import Image

from vit_jax.config.keys import changed
from vit_jax.messages import InputError, say
from vit_jax.segmentation.augment import MaskAugmentation
from vit_jax.segmentation.confusion import Confusion
from vit_jax.segmentation.legend import Legend, names_of
from vit_jax.segmentation.masks import IGNORED
from vit_jax.segmentation.meaning import VOID, Meaning, Survey
from vit_jax.segmentation.segmenter import Segmenter
from vit_jax.tasks.task import Metrics, Task

MAX_CLASSES = 255
MANY_SIZES = 4  # Training images whose areas differ by this factor teach no scale in pixels.


class Segmentation(Task):
    """The model gives each pixel a logit for each class. The main score is the mean IoU."""

    main_score = "miou"
    maximize = True
    labels = "masks"
    finished = "probabilities"
    slow_to_score = True
    augmentation = MaskAugmentation
    resize = "squash"  # A mask covers the whole image, so none of it may be cut off.
    # The loss weighs each class by its rarity to this power, since the mIoU counts all alike.
    balance: float = 0.35
    limits: ClassVar = {"balance": (0, 1)}
    # What `study` and the builder learn of the training data, where it differs from this.
    has_soft_edges = False
    has_void = False  # Whether 255 marks pixels without a label.
    has_many_sizes = False
    pixel_metres = 0.0  # The side of a pixel on the ground, if the images are maps.

    def __init__(self, legend: Legend = (), ignore_index: int = -1, **attributes: Any) -> None:  # type: ignore[assignment]
        super().__init__(**attributes)
        self.legend = list(legend)
        self.ignore_index = ignore_index

    @classmethod
    def from_config(cls, config: ConfigDict, **attributes: Any) -> Self:
        keys = ("augment.mixup", "augment.cutmix", "train.image_sizes", "data.crop_", "data.resize")
        if unfit := [key for key in changed(config, *keys) if key != "data.resize=squash"]:
            raise InputError(f"{', '.join(unfit)} does not work with masks. Leave it out.")
        return cls(**attributes, ignore_index=config.data.ignore_index)

    def wrap_backbone(self, backbone: nn.Module) -> nn.Module:
        return Segmenter(backbone, len(self.names))

    def study(self, labels: list[str]) -> None:
        survey = Survey.of(labels, self.legend)
        meaning = Meaning.of(survey, self.legend, self.ignore_index)
        say(meaning.table(survey))
        self.names = meaning.names
        self.indices = meaning.indices
        self.palette = meaning.palette
        self.has_soft_edges = meaning.are_soft
        self.has_void = VOID in survey.pixels and meaning.indices[VOID] == IGNORED

        pixels = np.zeros(len(self.names))
        for value in survey.values:
            if self.indices[value] != IGNORED:
                pixels[self.indices[value]] += survey.pixels[value]
        if np.count_nonzero(pixels) < 2 or len(self.names) > MAX_CLASSES:
            raise InputError(f"The training masks must have from 2 to {MAX_CLASSES} classes.")
        self.weights = (np.maximum(pixels / pixels.sum(), 1e-4) ** -self.balance).astype("f")

        # `masks_of_images.py` reads a far larger image than these by what is noted here.
        areas = survey.sizes.prod(axis=1)
        small, large = np.percentile(areas, [25, 75])
        self.tile = np.median(survey.sizes, axis=0).astype(int).tolist()
        self.largest = int(areas.max())
        self.has_many_sizes = bool(large >= MANY_SIZES * small)

    @property
    def meaning(self) -> Meaning:
        """What the values in the training data's masks mean."""
        shape_names = names_of(self.legend)
        return Meaning(self.names, self.indices, self.palette, shape_names, self.has_soft_edges)

    def mask(self, label: str) -> np.ndarray:
        """Returns each pixel's class, or IGNORED."""
        return self.meaning.classes(label)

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

        return Confusion.of(pairs(), self.meaning).scores()
