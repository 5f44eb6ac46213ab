"""Turns a batch of pixels into what the model takes: augmented, resized and normalised images."""

import dataclasses

import flax.linen as nn
import jax

from vit_jax.data.augment import Augmentation
from vit_jax.data.loader import Batch, ImageSize
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError
from vit_jax.tasks import Task


@dataclasses.dataclass(frozen=True)
class Views:
    """The step's `augment`. It runs on the device."""

    task: Task
    augmentation: Augmentation
    preprocessing: Preprocessing

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        """An image's keys follow from its index in the whole batch, whichever device has it."""

        def keys(stream: int) -> jax.Array:
            each = jax.vmap(jax.random.fold_in, (None, 0))(key, batch["example_index"])
            return jax.vmap(jax.random.fold_in, (0, None))(each, 2**30 + stream) if stream else each

        def augment(
            pixels: jax.Array, targets: jax.Array, view: int, gently: bool = False
        ) -> tuple[jax.Array, jax.Array]:
            change = self.augmentation.gentle() if gently else self.augmentation
            return change(keys(view), pixels, targets, batch["visits"] + view)

        arrays = {name: x for name, x in batch.items() if name != "size"}
        views = dict(self.task.views(arrays | {"keys": keys(-1)}, augment))
        for name in [name for name in views if name.endswith("pixels")]:
            if (size := batch.get("size")) and (size.rows, size.columns) != self.preprocessing.size:
                shape = (len(views[name]), size.rows, size.columns, views[name].shape[-1])
                views[name] = jax.image.resize(views[name], shape, "bilinear")
            views[name.replace("pixels", "images")] = self.preprocessing.normalize(views[name])
        return views


def growing_sizes(
    heights: tuple[int, ...], full: tuple[int, int], module: nn.Module
) -> list[ImageSize]:
    """A resolution that grows during the run (Howard 2018; Tan and Le 2021, arXiv:2104.00298).

    The first epochs learn coarse shapes, which a smaller image shows for much less compute.
    """
    key, stride = (
        f"train.image_sizes={','.join(map(str, heights))}",
        getattr(module, "patch_stride", 1),
    )
    if heights and getattr(module, "positions", None) == "learned":
        raise InputError(
            f"{key} needs positions that fit any size, and a learned table does not. Use "
            "model.positions=sincos, relative or rope."
        )
    if any(height % stride or height > full[0] for height in heights):
        raise InputError(f"{key} must be multiples of {stride}, up to data.image_size's {full[0]}.")
    return [ImageSize(h, max(1, round(h * full[1] / full[0] / stride)) * stride) for h in heights]
