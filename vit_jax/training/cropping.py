"""Has the loader cut the random crops, where its images show more than the device would get."""

import dataclasses
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.data.cropping_loader import CroppingLoader
from vit_jax.data.crops import RandomCrop
from vit_jax.data.loader import Batch, Loader
from vit_jax.tasks.task import Task, first_context
from vit_jax.training.views import name_in


def with_crops(loader: Loader, task: Task, config: ConfigDict) -> Loader:
    """Returns a loader that cuts one crop for each view that the task asks `augment` for."""
    keys = config.augment
    crop = RandomCrop(loader.split.preprocessing, keys.crop_area, keys.crop_uniform)
    is_cropped = keys.crop_area < 1 or keys.crop_padding
    if not (is_cropped and crop.shows_more_than(loader.split.sizes())):
        return loader

    views, uncropped = _views_asked_for(task, loader.sample(np.zeros(2, int)))
    if not own_code.is_packaged(task.views):  # The user's code may also read the pixels directly.
        uncropped = set(views)
    also_fitted = frozenset(uncropped & views.keys())
    # A batch has one mask for each image, so for several views the device crops them together.
    has_several_views = also_fitted or len(views.get("pixels", ())) > 1
    if not views or (task.labels == "masks" and has_several_views):
        return loader
    fields = {field.name: getattr(loader, field.name) for field in dataclasses.fields(loader)}
    return CroppingLoader(**fields, crop=crop, views=views, also_fitted=also_fitted)


def _views_asked_for(task: Task, sample: Batch) -> tuple[dict[str, list[int]], set[str]]:
    """Notes the task's calls of `augment`.

    Returns the views to crop by the name of their pixels, and the names of the pixels that the
    device itself must change, from the image as evaluation sees it.
    """
    views: dict[str, list[int]] = {}
    uncropped: set[str] = set()

    def run(batch: Batch, keys: jax.Array) -> None:
        def augment(
            pixels: jax.Array,
            targets: jax.Array,
            view: int,
            gently: bool = False,
            area: Any = None,
            scale: float = 1.0,
        ) -> Any:
            name = name_in(batch, pixels)
            if gently or area or not name:
                uncropped.add(name)
            else:
                views[name] = sorted({*views.get(name, ()), view})
            return pixels.astype("float32"), targets

        task.views(first_context(task) | batch | {"keys": keys}, augment)

    jax.eval_shape(run, sample, jax.eval_shape(lambda: jax.random.split(jax.random.key(0))))
    return views, uncropped
