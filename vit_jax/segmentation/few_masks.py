"""Makes more of few masks, when only the head is trained.

A frozen backbone's features are computed once, so there is no new augmentation at each step. In its
place, each image gets a few enlarged crops, whose features are computed once too. They show its
things at other scales, and cut by other patches. None is mirrored: a class may be "left lung".
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from vit_jax.data.crops import RandomCrop
from vit_jax.data.decoding import hash_of
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Batch, Loader
from vit_jax.segmentation.task import Segmentation
from vit_jax.training.experiment import Experiment, Inputs
from vit_jax.transfer.trained_head import on_features

VIEWS = 50  # Crops are added until there are about this many images.
LEAST_AREA = 0.3  # The smallest part of an image that a crop shows.
WINDOW = 18  # The side, in patches, of the part of a feature map that one step takes.
PART = "part"  # The column with each view's box, in fractions of its image's width and height.


def with_crops(experiment: Experiment, inputs: Inputs) -> Experiment:
    """Returns a probe's experiment with crops added to its training images, if those are few."""
    data = experiment.data
    train = data.splits["train"]
    if len(train) >= VIEWS:
        return experiment
    views = _with_views(train, math.ceil(VIEWS / len(train)) - 1)
    more: Any = dataclasses.replace(data, splits=data.splits | {"train": views})
    larger = on_features(experiment.config, experiment.task, inputs, more, experiment.model)
    loader = WindowLoader(**vars(larger.loader))
    objective = experiment.objective
    if experiment.config.task == "segmentation":  # A user's subclass keeps its own loss.
        objective = WithDice(**vars(experiment.task))
    return dataclasses.replace(experiment, model=larger.model, loader=loader, objective=objective)


class WithDice(Segmentation):
    """Adds the Dice loss, which like the mIoU counts each class alike however few pixels it has."""

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        dice = dice_loss(jax.nn.softmax(outputs), targets)
        return {"loss": super().loss(outputs, targets)["loss"] + dice[:, None, None]}


def dice_loss(probabilities: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns for each image 1 minus a soft IoU, averaged over the classes that the image has.

    This is the Jaccard form of the loss of Milletari et al. 2016. `targets` are one-hot, or zeros.
    """
    probabilities = probabilities * targets.sum(axis=-1, keepdims=True)
    overlap = (probabilities * targets).sum(axis=(1, 2))  # [images, classes]
    union = (probabilities**2 + targets).sum(axis=(1, 2)) - overlap
    is_there = targets.any(axis=(1, 2))
    losses = is_there * (1 - overlap / (union + 1e-6))
    return losses.sum(axis=1) / (is_there.sum(axis=1) + 1e-6)


def _with_views(train: ImageSplit, crops_each: int) -> ImageSplit:
    """Adds the crops. They follow from each image and not the seed, so runs share the cache."""
    crop = RandomCrop(train.preprocessing, LEAST_AREA)
    rows = list(range(len(train)))
    pixels = list(train.pixels(np.array(rows)))
    hashes = train.hashes.tolist()
    parts = [[0.0, 0.0, 1.0, 1.0]] * len(train)
    for row in range(len(train)):
        _, image = train.open(row, dataclasses.replace(train.examples.reading, side=0))
        for draws in np.random.RandomState(hashes[row] % 2**32).rand(crops_each, 4).tolist():
            rows.append(row)
            pixels.append(crop.cut(image, draws))
            hashes.append(hash_of(pixels[-1].tobytes()))
            parts.append(crop.part(image, draws))
    examples = train.examples.take(np.array(rows)).with_columns({PART: np.array(parts)})
    return ImageSplit(
        examples, train.preprocessing, np.array(hashes, np.uint64), np.stack(pixels), train.seconds
    )


@dataclasses.dataclass(frozen=True)
class WindowLoader(Loader):
    """Takes a random window of each feature map, with the part of the mask that lies under it.

    The head reads each patch nearly alone, so a window teaches it as well as a whole map does, and
    a step takes a fraction of the time.
    """

    _targets: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)  # Of whole views.

    def _collated(self, sources: dict[str, np.ndarray], step: int, wanted: Any) -> Batch:
        rows = sources["pixels"]
        # Numbers are drawn for the whole batch, so that a window does not depend on who cuts it.
        draws = np.random.RandomState([self.sampler.seed, step, 3]).rand(len(rows), 2)
        windows = list(map(self._window, rows[wanted].tolist(), draws[wanted]))
        return {name: np.stack([each[name] for each in windows]) for name in windows[0]}

    def _window(self, row: int, draws: np.ndarray) -> Batch:
        example = self.split[row] | {PART: self.split.images.examples.columns[PART][row]}
        key = example["label"], *example[PART]
        if key not in self._targets:
            self._targets[key] = self.collate([example])["targets"][0]
        features = example["features"]
        targets = self._targets[key]

        in_features = []
        in_targets = []
        for patches, pixels, draw in zip(features.shape[:2], targets.shape[:2], draws, strict=True):
            side, left_over = divmod(pixels, patches)
            length = patches if left_over else min(WINDOW, patches)
            # The window's centre is uniform over the map, so that the borders get their share.
            start = int(np.clip(draw * patches - length / 2 + 0.5, 0, patches - length))
            in_features.append(slice(start, start + length))
            in_targets.append(slice(start * side, (start + length) * side + left_over))
        return {"features": features[*in_features], "targets": targets[*in_targets]}
