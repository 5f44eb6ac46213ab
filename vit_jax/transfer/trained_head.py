"""A probe whose head the training loop fits, on cached features, by the task's own loss.

The solver knows only classes, tags and numbers. This serves the rest: a task with a loss of its
own, and a head of several layers.
"""

import dataclasses
import functools
import time
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Batch, Loader
from vit_jax.datasets.dataset import ImageData
from vit_jax.inference.image_runner import ImageRunner, pick_head_inputs, picked
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.jaxprs import needed, product_flops
from vit_jax.runtime.placement import Placement
from vit_jax.tasks.task import Task
from vit_jax.training.build import image_sampler
from vit_jax.training.experiment import Experiment, Inputs, Model, Predictor
from vit_jax.transfer.head import head_of
from vit_jax.transfer.weights import frozen_runner


def on_features(
    config: ConfigDict, task: Task, inputs: Inputs, data: ImageData, whole: Model
) -> Experiment:
    """Returns the experiment that trains only the head of this model."""
    weights = whole.init_inputs
    backbone = frozen_runner(config, whole.module, weights, data.preprocessing)
    features = {name: FeatureSplit(images, backbone, name) for name, images in data.splits.items()}
    model = HeadOnFeatures(
        module=whole.module,
        init=whole.init,
        init_inputs=weights,
        cpu_micro_batch=1 if wraps_backbone(whole.module) else config.train.batch_size,
        learning_rate_scales={name: float(name.startswith("params/head/")) for name in weights},
        head=head_of(backbone),
        features=features,
    )
    sampler = image_sampler(config, data.splits["train"].labels)
    return Experiment(
        config=config,
        permissions=inputs.permissions,
        task=task,
        objective=task,
        data=data,
        model=model,
        loader=Loader(features["train"], task.collate, sampler),
        augment=features_as_inputs,
        callbacks=data.callbacks,
    )


def head_inputs(backbone: ImageRunner, images: ImageSplit, title: str) -> np.ndarray:
    """Returns what the head reads of each image: a vector, or for a wrapped backbone a map."""
    cached = backbone.cached_maps if wraps_backbone(backbone.module) else backbone.cached
    return cached(images, title, pick_head_inputs)


def pooled_features(backbone: ImageRunner, images: ImageSplit) -> np.ndarray:
    """Returns one vector for each image, from a model whose head reads maps."""
    found = head_inputs(backbone, images, "Features")
    return np.stack(list(map(head_of(backbone).pooled, found)))


def features_as_inputs(key: jax.Array, batch: Batch) -> Batch:
    """A probe's `augment`. A task gives the model `batch["images"]`, which here are features."""
    return {"images": batch["features"], "targets": batch["targets"]}


@dataclasses.dataclass
class FeatureSplit:
    """A split whose examples have `features` in place of pixels. They are computed on first use."""

    images: ImageSplit
    backbone: ImageRunner
    name: str
    seconds: float = 0.0  # How long decoding and the backbone took.
    _features: np.ndarray | None = None
    streamed: ClassVar = False

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> dict[str, Any]:
        size = self.images.preprocessing.size
        return {"features": np.asarray(self.features[row]), "label": self.label(row), "size": size}

    def label(self, row: int) -> str:
        return self.images.label(row)

    def take(self, rows: np.ndarray) -> "FeatureSplit":
        return FeatureSplit(self.images.take(rows), self.backbone, self.name)

    @property
    def features(self) -> np.ndarray:
        if self._features is None:
            started = time.perf_counter()
            self._features = head_inputs(self.backbone, self.images, f"Features of {self.name}")
            self.seconds = self.images.seconds + time.perf_counter() - started
        return self._features


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadOnFeatures(Model):
    """The state still holds the whole model, with all but its head frozen."""

    head: Any
    features: dict[str, FeatureSplit]

    @property
    def trained_part(self) -> nn.Module:
        return self.head

    def predictor(self, experiment: Experiment, placement: Placement) -> Predictor:
        # Maps of features are stored in 16 bits, and are too large for one batch.
        apply = functools.partial(self.head.apply, train=False)
        forward = Forward(lambda variables, x: apply(variables, x.astype("float32")), placement)

        def predict(variables: Any, images: ImageSplit, title: str) -> Any:
            (split,) = (x for x in self.features.values() if x.images is images)
            return forward.batches(variables, split.features.__getitem__, len(split))

        return predict

    def flops_before_training(self) -> float:
        """Counts the one pass of each training image through the backbone."""
        train = self.features["train"]
        backbone = train.backbone
        forward = picked(backbone.module, backbone.preprocessing, pick_head_inputs)
        variables = unflatten_dict(backbone.weights, sep="/")
        traced = jax.make_jaxpr(forward)(variables, train.images.pixels(np.zeros(1, int)))
        return product_flops(needed(traced)) * len(train)
