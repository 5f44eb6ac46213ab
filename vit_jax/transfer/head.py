"""A model's last layer as a module of its own, which is all that a probe fits."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.inference.image_runner import ImageRunner, pick_head_inputs, picked
from vit_jax.messages import InputError
from vit_jax.models.backbone import recording_head
from vit_jax.models.wrapped import wraps_backbone


class Head(nn.Module):
    """The model's own last layer, alone. Its parameters have the same names as in the model."""

    features: int
    use_bias: bool
    gain: float

    @nn.compact
    def __call__(self, features: jax.Array, *, train: bool) -> jax.Array:
        return self.gain * nn.Dense(self.features, self.use_bias, name="head")(features)


def head_of(backbone: ImageRunner) -> Any:
    """Returns the model's head as a module. Refuses a model whose outputs are not its head's."""
    module: Any = backbone.module
    fit = backbone.preprocessing
    weights = dict(backbone.weights)
    if wraps_backbone(module):
        features = picked(module, fit, pick_head_inputs)
        maps = jax.eval_shape(features, unflatten_dict(weights, sep="/"), fit.noise(1))
        return module.head_alone(fit.shape, maps.shape[1:3])

    shape = weights["params/head/kernel"].shape
    weights["params/head/kernel"] = np.random.RandomState(0).normal(size=shape).astype(np.float32)
    is_unchanged = []

    def run(variables: Any, pixels: jax.Array) -> Any:
        with recording_head() as calls:
            outputs = module.apply(variables, fit.normalize(pixels), train=False)
        is_unchanged.append(outputs is calls[0][1])
        return outputs, calls[0][1]

    inputs = (unflatten_dict(weights, sep="/"), fit.noise(2))
    outputs, of_head = jax.eval_shape(run, *inputs)
    head = Head(shape[-1], "params/head/bias" in weights, gain=1.0)
    if all(is_unchanged):
        return head
    if outputs.shape == of_head.shape:  # A constant factor is fine: DeiT averages two heads.
        outputs, of_head = map(np.float64, jax.jit(run)(*inputs))
        gain = (outputs * of_head).sum() / (of_head * of_head).sum()
        if np.abs(outputs - gain * of_head).max() <= 1e-4 * np.abs(outputs).max():
            return head.clone(gain=float(f"{gain:.6g}"))
    raise InputError(
        'A linear probe needs a model whose outputs are those of its layer "head", and this one '
        "changes them afterwards. Use --config=finetune."
    )
