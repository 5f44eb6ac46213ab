"""The builder of a segmentation run: the usual ones, with the masks' classes, shape and checks."""

import numpy as np
from ml_collections import ConfigDict

from vit_jax.config import typed
from vit_jax.data.examples import Source
from vit_jax.data.image_split import ImageSplit
from vit_jax.datasets.splitting import DataOptions
from vit_jax.messages import InputError
from vit_jax.segmentation.assessing import check_masks
from vit_jax.segmentation.few_masks import with_crops
from vit_jax.segmentation.labels import MaskLabel
from vit_jax.segmentation.legend import legend_of
from vit_jax.segmentation.maps import pixel_metres
from vit_jax.segmentation.masks import read_mask
from vit_jax.segmentation.masks_of_images import is_far_larger, whole_image
from vit_jax.segmentation.task import Segmentation
from vit_jax.training.build import from_scratch
from vit_jax.training.experiment import Experiment, Inputs
from vit_jax.transfer import experiment as transfer


def build(config: ConfigDict, task: Segmentation, inputs: Inputs) -> Experiment:
    source = typed(DataOptions, config.data, given=inputs.data).open("masks")
    task.legend = legend_of(list(source.values()))
    if config.init_from:
        is_area = len(set(config.data.image_size)) == 1  # One number gives no shape.
        experiment = transfer.build(config, task, inputs, _usual_aspect(source) if is_area else 0.0)
    else:
        experiment = from_scratch(config, task, inputs)
    task.pixel_metres = _usual_pixel_metres(experiment.data.splits["train"])
    for split in experiment.data.splits.values():
        _check(task, split)
    if config.init_from and config.transfer.method == "linear_probe":
        return with_crops(experiment, inputs)
    return experiment


def _check(task: Segmentation, split: ImageSplit) -> None:
    """Refuses a bad mask, and an image that training's evaluation could not resize whole."""
    for name, size in zip(split.examples.ids, check_masks(task, task.meaning, split), strict=True):
        if is_far_larger(task, *size) and (task.pixel_metres or not task.has_many_sizes):
            raise InputError(
                f"{name} is far larger than any training image. Resize the held-out images to the "
                "size of the training images. Or leave them out, and score them afterwards with "
                "evaluate --data and --large."
            )


def _usual_aspect(source: Source) -> float:
    """Returns the median of the training masks' columns for each row, from a sample of them."""
    few = (source.get("train") or next(iter(source.values()))).spread(16)
    shapes = [read_mask(MaskLabel.parse(few.label(row))).values.shape for row in range(len(few))]
    return float(np.median([columns / rows for rows, columns in shapes]))


def _usual_pixel_metres(train: ImageSplit) -> float:
    """Returns the median size of a few images' pixels on the ground, or 0 if they are no maps."""
    rows = np.unique(np.linspace(0, len(train) - 1, 5).astype(int))
    return float(np.median([pixel_metres(whole_image(train, row)) for row in rows]))
