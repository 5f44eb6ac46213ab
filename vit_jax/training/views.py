"""Turns a batch of pixels into what the model takes: augmented, resized and normalised images."""

import dataclasses
from typing import Self

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from vit_jax.config import typed
from vit_jax.config.keys import changed
from vit_jax.data.augment import Augmentation
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError
from vit_jax.tasks.task import Task, first_context

LEVELS_PER_DEVIATION = 64  # Channels that are not RGB are augmented on this scale, around 128.


@dataclasses.dataclass(frozen=True)
class Views:
    """The step's `augment`. It runs on the device."""

    task: Task
    augmentation: Augmentation
    preprocessing: Preprocessing
    module: nn.Module | None = None

    @classmethod
    def of(
        cls,
        config: ConfigDict,
        task: Task,
        preprocessing: Preprocessing,
        module: nn.Module | None = None,
    ) -> Self:
        is_rgb = not preprocessing.values
        if not is_rgb and (keys := changed(config, "augment.colour_jitter", "augment.greyscale")):
            raise InputError(f"{' and '.join(keys)} needs RGB images. For these, set it to 0.")
        function = None
        if config.augment.function:
            from vit_jax.config.own_keys import with_arguments

            function = with_arguments("augment.function", config)
        augmentation = typed(task.augmentation, config.augment, is_rgb=is_rgb, function=function)
        return cls(task, augmentation, preprocessing, module)

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        """Returns the task's views of a batch, each as pixels and as normalised images."""
        fit = self.preprocessing
        host_crops = batch.get("crops", {})

        def keys(stream: int) -> jax.Array:
            """An image's key follows from its index in the whole batch, whichever device has it."""
            each = jax.vmap(jax.random.fold_in, (None, 0))(key, batch["example_index"])
            return jax.vmap(jax.random.fold_in, (0, None))(each, 2**30 + stream) if stream else each

        def augment(
            pixels: jax.Array,
            targets: jax.Array,
            view: int,
            gently: bool = False,
            area: tuple[float, float] | None = None,
            scale: float = 1.0,
        ) -> tuple[jax.Array, jax.Array]:
            change = self.augmentation.gentle() if gently else self.augmentation
            crop_name = f"{name_in(batch, pixels)} {view}"
            if area:
                change = dataclasses.replace(change, crop_area=area[0], most_crop_area=area[1])
            elif not gently and crop_name in host_crops:  # See `data/crops.py`.
                pixels = pixels if host_crops[crop_name] is None else host_crops[crop_name]
                change = dataclasses.replace(change, crop_area=1.0)
            if fit.values:
                pixels = fit.normalize(pixels) * LEVELS_PER_DEVIATION + 128
            pixels, targets = change(keys(view), pixels, targets, batch["visits"] + view)
            if fit.values:
                pixels = fit.unnormalize((pixels - 128) / LEVELS_PER_DEVIATION)
            return self._scaled(pixels, scale, scale), targets

        arrays = {name: x for name, x in batch.items() if name not in ("size", "crops")}
        context = first_context(self.task)  # During training, the batch has the step's own.
        views = self.task.views(context | arrays | {"keys": keys(-1)}, augment)
        views = {name: x for name, x in views.items() if name not in context}
        for name in [name for name in views if name.endswith("pixels")]:  # As `Task.views` says.
            if size := batch.get("size"):
                scales = (size.rows / fit.size[0], size.columns / fit.size[1])
                views[name] = self._scaled(views[name], *scales)
            views[name.replace("pixels", "images")] = fit.normalize(views[name])
        return views

    def _scaled(self, pixels: jax.Array, *scales: float) -> jax.Array:
        """Resizes images by a factor for the rows and one for the columns, in whole patches."""
        if scales == (1, 1):
            return pixels
        if self.task.labels == "masks" or getattr(self.module, "positions", None) == "learned":
            raise InputError(
                "augment(scale=...) needs a task without masks, and positions that fit any size. "
                "Use model.positions=sincos, relative or rope."
            )
        stride = getattr(self.module, "patch_stride", 1)
        batch, *sides, channels = pixels.shape
        sides = [max(1, round(n * x / stride)) * stride for n, x in zip(sides, scales, strict=True)]
        return jax.image.resize(pixels, (batch, *sides, channels), "bilinear")


def name_in(batch: Batch, pixels: jax.Array) -> str:
    """Returns the name under which the batch holds these very pixels, or else nothing."""
    return next((n for n in ("pixels", "unlabelled_pixels") if batch.get(n) is pixels), "")
