"""An image model's forward pass over pixels that already have its size, on every device."""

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


def forward_of(
    module: nn.Module,
    preprocessing: Preprocessing,
    placement: Placement,
    pick: Pick = lambda outputs, sown, head_inputs: outputs,
) -> Forward:
    def function(variables: Any, pixels: jax.Array) -> jax.Array:
        def compute() -> jax.Array:
            with at_the_head() as head_inputs:
                images = preprocessing.normalize(pixels)
                outputs, sown = module.apply(variables, images, train=False, mutable="outputs")
            return pick(outputs, sown.get("outputs", {}), head_inputs)

        skip = placement.layers.fast_on and getattr(module, "skip_unread", True)
        return without_unread(compute) if skip else compute()

    return Forward(function, placement)


def _features(_: Any, sown: dict[str, Any], head_inputs: list[jax.Array]) -> jax.Array:
    if not (found := sown.get("features") or head_inputs):
        raise InputError(
            'For embed, name the last layer "head", or self.sow("outputs", "features", x).'
        )
    return found[0]


class ImageRunner:
    def __init__(
        self, module: nn.Module, weights: Weights, preprocessing: Preprocessing, fast: bool = True
    ) -> None:
        size = sum(array.nbytes for array in weights.values())
        micro_batch = cpu_micro_batch(module, preprocessing.size)
        placement = Placement.choose(Runtime(fast_layers=fast), micro_batch, size)
        self._placed = placement.put_weights(unflatten_dict(weights, sep="/"))
        model = module, preprocessing, placement
        self._logits, self._features = forward_of(*model), forward_of(*model, _features)
        self._head_inputs = forward_of(*model, lambda outputs, sown, head_inputs: head_inputs[0])

    def logits(self, pixels: Pixels, title: str | None = None) -> np.ndarray:
        """A model with no head gives its features."""
        return self._run(self._logits, pixels, title)

    def features(self, pixels: Pixels, title: str | None = None) -> np.ndarray:
        return self._run(self._features, pixels, title)

    def head_inputs(self, pixels: Pixels, title: str | None = None) -> np.ndarray:
        return self._run(self._head_inputs, pixels, title)

    def _run(self, forward: Forward, pixels: Pixels, title: str | None) -> np.ndarray:
        if isinstance(pixels, Split):
            return forward(
                self._placed, pixels.pixels, len(pixels), streamed=pixels.streamed, title=title
            )
        return forward(self._placed, pixels.__getitem__, len(pixels), title=title)
