"""Turns a batch of pixels into what the model takes: augmented, resized and normalised images."""

import dataclasses
import inspect
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from ml_collections import ConfigDict

from vit_jax.config import typed
from vit_jax.config.combinations import changed
from vit_jax.config.own_keys import with_arguments
from vit_jax.data.augment import Augmentation
from vit_jax.data.crops import RandomCrop
from vit_jax.data.loader import Batch, Cropping, ImageSize, Loader
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError
from vit_jax.tasks import Task
from vit_jax.tasks.task import first_context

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
        own = with_arguments("augment.function", config) if config.augment.function else None
        if own and task.labels == "masks" and "mask" not in inspect.signature(own).parameters:
            raise InputError(
                f"For masks, {config.augment.function} must take (key, image, mask), and return "
                "the image and the mask."
            )
        options = {"is_rgb": is_rgb, "moves_targets": task.labels == "masks", "function": own}
        return cls(task, typed(Augmentation, config.augment, **options), preprocessing, module)

    def __call__(self, key: jax.Array, batch: Batch) -> Batch:
        """An image's keys follow from its index in the whole batch, whichever device has it."""
        fit, crops = self.preprocessing, batch.get("crops", {})

        def keys(stream: int) -> jax.Array:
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
            if area:
                change = dataclasses.replace(change, crop_area=area[0], most_crop_area=area[1])
            elif not gently and (name := f"{_name_of(pixels, batch)} {view}") in crops:
                pixels = pixels if crops[name] is None else crops[name]
                change = dataclasses.replace(change, crop_area=1.0)  # The host has done that.
            if fit.values:
                pixels = fit.normalize(pixels) * LEVELS_PER_DEVIATION + 128
            pixels, targets = change(keys(view), pixels, targets, batch["visits"] + view)
            if fit.values:
                pixels = fit.unnormalize((pixels - 128) / LEVELS_PER_DEVIATION)
            return self._scaled(pixels, scale, scale), targets

        arrays = {name: x for name, x in batch.items() if name not in ("size", "crops")}
        context = first_context(self.task)  # The step has put its own in the batch.
        views = self.task.views(context | arrays | {"keys": keys(-1)}, augment)
        views = {name: x for name, x in views.items() if name not in context}
        for name in [name for name in views if name.endswith("pixels")]:
            if size := batch.get("size"):
                views[name] = self._scaled(
                    views[name], size.rows / fit.size[0], size.columns / fit.size[1]
                )
            views[name.replace("pixels", "images")] = fit.normalize(views[name])
        return views

    def _scaled(self, pixels: jax.Array, *scales: float) -> jax.Array:
        if scales == (1, 1):
            return pixels
        if self.task.labels == "masks" or getattr(self.module, "positions", None) == "learned":
            raise InputError(
                "A view of another scale needs a task without masks, and positions that fit any "
                "size. Use model.positions=sincos, relative or rope."
            )
        stride, (batch, *sides, channels) = getattr(self.module, "patch_stride", 1), pixels.shape
        sides = [max(1, round(n * x / stride)) * stride for n, x in zip(sides, scales, strict=True)]
        return jax.image.resize(pixels, (batch, *sides, channels), "bilinear")


def _name_of(pixels: jax.Array, batch: Batch) -> str:
    return next((n for n in ("pixels", "unlabelled_pixels") if batch.get(n) is pixels), "")


def with_crops(loader: Loader, task: Task, keys: ConfigDict) -> Loader:
    """Has the loader cut the random crops, if its images have more than the device would get.

    Which crops the task wants, and whether it also looks at the uncropped pixels, shows in a trace
    of its `views`. `keys` are the config's `augment`.
    """
    crop = RandomCrop(loader.split.preprocessing, keys.crop_area, keys.crop_uniform)
    if not (keys.crop_area < 1 or keys.crop_padding):
        return loader
    if not crop.shows_more_than(loader.split.sizes()):
        return loader
    wanted: dict[str, list[int]] = {}

    def views(batch: Batch, keys: jax.Array) -> Any:
        def augment(
            pixels: jax.Array,
            targets: jax.Array,
            view: int,
            gently: bool = False,
            area: Any = None,
            scale: float = 1.0,
        ) -> Any:
            if gently or area or not (name := _name_of(pixels, batch)):
                return pixels.astype("float32"), targets
            wanted[name] = sorted({*wanted.get(name, ()), view})
            return jax.numpy.zeros(pixels.shape), targets

        return task.views(first_context(task) | batch | {"keys": keys}, augment)

    batch = loader.sample(np.zeros(2, int))
    inputs = batch, jax.eval_shape(lambda: jax.random.split(jax.random.key(0)))
    traced = jax.make_jaxpr(views)(*inputs).jaxpr
    _, used = dce_jaxpr(traced, [True] * len(traced.outvars))
    is_used = jax.tree.unflatten(jax.tree.structure(inputs), used)[0]
    cropping = Cropping(crop, wanted, frozenset(name for name in wanted if is_used[name]))
    # A batch has one mask for each image, so for several views the device crops them together.
    if task.labels == "masks" and (cropping.also_fitted or len(wanted.get("pixels", ())) > 1):
        return loader
    return dataclasses.replace(loader, cropping=cropping if wanted else None)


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
