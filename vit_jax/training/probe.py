"""A linear probe: a head that is trained on the backbone's cached features."""

import dataclasses
import functools
import time
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Batch
from vit_jax.inference.image_runner import ImageRunner, pick_head_inputs
from vit_jax.messages import InputError
from vit_jax.models.backbone import recording_head


class Head(nn.Module):
    """The model's own last layer, alone. Its parameters have the same names as in the model."""

    features: int
    use_bias: bool
    gain: float

    @nn.compact
    def __call__(self, features: jax.Array, *, train: bool) -> jax.Array:
        return self.gain * nn.Dense(self.features, self.use_bias, name="head")(features)


def head_of(backbone: ImageRunner) -> Head:
    """Refuses a model whose outputs are not its head's, up to a constant factor."""
    weights, fit, is_plain = dict(backbone.weights), backbone.preprocessing, []
    random = np.random.RandomState(0)
    shape = weights["params/head/kernel"].shape
    weights["params/head/kernel"] = random.normal(size=shape).astype(np.float32)

    def run(variables: Any, pixels: jax.Array) -> Any:
        with recording_head() as calls:
            outputs = backbone.module.apply(variables, fit.normalize(pixels), train=False)
        is_plain.append(outputs is calls[0][1])
        return outputs, calls[0][1]

    inputs = unflatten_dict(weights, sep="/"), np.uint8(random.randint(256, size=(2, *fit.size, 3)))
    outputs, of_head = jax.eval_shape(run, *inputs)
    head = Head(shape[-1], "params/head/bias" in weights, gain=1.0)
    if all(is_plain):
        return head
    if outputs.shape == of_head.shape:  # DeiT, for one, takes the mean of two heads.
        outputs, of_head = map(np.float64, jax.jit(run)(*inputs))
        gain = (outputs * of_head).sum() / (of_head * of_head).sum()
        if np.abs(outputs - gain * of_head).max() <= 1e-4 * np.abs(outputs).max():
            return head.clone(gain=float(f"{gain:.6g}"))
    raise InputError(
        'A linear probe needs a model whose outputs are those of its layer "head", and this one '
        "changes them afterwards. Use --config=finetune."
    )


def features_as_inputs(key: jax.Array, batch: Batch) -> Batch:
    """A probe's `augment`. A task gives the model `batch["images"]`, which here are features."""
    return {"images": batch["features"], "targets": batch["targets"]}


@dataclasses.dataclass
class FeatureSplit:
    """A split whose examples have `features` in place of pixels. They are computed on first use."""

    images: ImageSplit
    backbone: ImageRunner
    name: str
    seconds: float = 0.0  # That decoding and the backbone took.
    streamed: ClassVar = False

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"features": self.features[row], "label": self.label(row)}

    def label(self, row: int) -> str:
        return self.images.label(row)

    def take(self, rows: np.ndarray) -> "FeatureSplit":
        return FeatureSplit(self.images.take(rows), self.backbone, self.name)

    @functools.cached_property
    def features(self) -> np.ndarray:
        started = time.perf_counter()
        features = self.backbone.cached(self.images, f"Features of {self.name}", pick_head_inputs)
        self.seconds = self.images.seconds + time.perf_counter() - started
        return features
