"""The builder of a segmentation run: the usual ones, with the masks' shape and their checks."""

from ml_collections import ConfigDict

from vit_jax.config import typed
from vit_jax.datasets.splitting import DataOptions
from vit_jax.segmentation.masks_of_images import check_masks, usual_aspect
from vit_jax.segmentation.task import Segmentation
from vit_jax.training.build import from_scratch
from vit_jax.training.experiment import Experiment, Inputs
from vit_jax.transfer import experiment as transfer


def build(config: ConfigDict, task: Segmentation, inputs: Inputs) -> Experiment:
    if config.init_from:
        aspect = 0.0
        if len(set(config.data.image_size)) == 1:  # One number gives the area, and not the shape.
            aspect = usual_aspect(typed(DataOptions, config.data, given=inputs.data).open("masks"))
        experiment = transfer.build(config, task, inputs, aspect)
    else:
        experiment = from_scratch(config, task, inputs)
    for name, split in experiment.data.splits.items():
        check_masks(task, split, whole=name != "train")
    return experiment
