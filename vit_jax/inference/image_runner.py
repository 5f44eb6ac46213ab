"""An image model's forward pass over pixels that already have its size, on every device."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.data.images.splits import Split
from vit_jax.fast.unread import without_unread
from vit_jax.inference.heads import at_the_head
from vit_jax.inference.inputs import FittedImages
from vit_jax.messages import InputError
from vit_jax.parallel.forward import Forward
from vit_jax.parallel.micro_batch import cpu_micro_batch
from vit_jax.parallel.placement import Placement, Runtime
from vit_jax.workdir.metadata import Weights

Pixels = Split | FittedImages | np.ndarray  # The last is uint8 [images, rows, columns, 3].
Pick = Callable[[Any, dict[str, Any], list[jax.Array]], jax.Array]


def the_outputs(outputs: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    """A model with no head gives its features."""
    return outputs


def the_features(outputs: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    if not (found := sown.get("features") or head_inputs):
        raise InputError(
            'For embed, name the last layer "head", or self.sow("outputs", "features", x).'
        )
    return found[0]


def the_head_inputs(outputs: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    return head_inputs[0] if head_inputs else sown.get("features", [outputs])[0]


def outputs_and_head_inputs(*found: Any) -> jax.Array:
    return jax.numpy.concatenate([the_outputs(*found), the_head_inputs(*found)], axis=-1)


def picked(
    module: nn.Module, preprocessing: Preprocessing, pick: Pick
) -> Callable[[Any, jax.Array], jax.Array]:
    def function(variables: Any, pixels: jax.Array) -> jax.Array:
        with at_the_head() as head_inputs:
            images = preprocessing.normalize(pixels)
            outputs, sown = module.apply(variables, images, train=False, mutable="outputs")
        return pick(outputs, sown.get("outputs", {}), head_inputs)

    return function


def forward_of(
    module: nn.Module, preprocessing: Preprocessing, placement: Placement, pick: Pick = the_outputs
) -> Forward:
    plain = picked(module, preprocessing, pick)
    if placement.layers.fast_on and getattr(module, "skip_unread", True):
        return Forward(lambda *inputs: without_unread(lambda: plain(*inputs)), placement)
    return Forward(plain, placement)


def run_over(forward: Forward, variables: Any, pixels: Pixels, title: str | None) -> np.ndarray:
    if isinstance(pixels, Split):
        return forward(variables, pixels.pixels, len(pixels), streamed=pixels.streamed, title=title)
    return forward(variables, pixels.__getitem__, len(pixels), title=title)


class ImageRunner:
    """Nothing goes to the devices until it is first run."""

    def __init__(
        self, module: nn.Module, weights: Weights, preprocessing: Preprocessing, fast: bool = True
    ) -> None:
        self.module, self.weights, self.preprocessing = module, weights, preprocessing
        size = sum(array.nbytes for array in weights.values())
        micro_batch = cpu_micro_batch(module, preprocessing.size)
        self._placement = Placement.choose(Runtime(fast_layers=fast), micro_batch, size)
        self._forward = functools.cache(
            functools.partial(forward_of, module, preprocessing, self._placement)
        )

    @functools.cached_property
    def _placed(self) -> Any:
        return self._placement.put_weights(unflatten_dict(self.weights, sep="/"))

    def run(self, pick: Pick, pixels: Pixels, title: str | None = None) -> np.ndarray:
        return run_over(self._forward(pick), self._placed, pixels, title)
