"""`train.image_sizes`: a resolution that grows during the run.

The first epochs learn coarse shapes, which a smaller image shows for much less compute (Howard
2018; Tan and Le 2021, arXiv:2104.00298).
"""

import dataclasses

import jax

from vit_jax.messages import InputError
from vit_jax.training.experiment import Experiment


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ImageSize:
    """The resolution to train a batch at. It is static, so each size gets a compiled step."""

    rows: int
    columns: int


def with_growing_sizes(experiment: Experiment) -> Experiment:
    heights = experiment.config.train.image_sizes
    key = f"train.image_sizes={','.join(map(str, heights))}"
    module = experiment.model.module
    stride = getattr(module, "patch_stride", 1)
    rows, columns = experiment.data.preprocessing.size
    if getattr(module, "positions", None) == "learned":
        raise InputError(
            f"{key} needs positions that fit any size, and a learned table does not. Use "
            "model.positions=sincos, relative or rope."
        )
    if any(height % stride or height > rows for height in heights):
        raise InputError(
            f"{key} must be multiples of {stride}, up to the height of data.image_size, which is "
            f"{rows}."
        )
    widths = [max(1, round(height * columns / rows / stride)) * stride for height in heights]
    sizes = list(map(ImageSize, heights, widths))
    return dataclasses.replace(
        experiment, loader=dataclasses.replace(experiment.loader, sizes=sizes)
    )
