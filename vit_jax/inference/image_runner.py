"""An image model's forward pass over pixels that already have its size, on every device."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.interpreters.partial_eval import dce_jaxpr

from vit_jax.cache import digest
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.data.images.splits import Split
from vit_jax.fast.unread import without_unread
from vit_jax.inference.heads import at_the_head
from vit_jax.inference.inputs import FittedImages
from vit_jax.messages import InputError
from vit_jax.parallel.forward import Forward
from vit_jax.parallel.micro_batch import cpu_micro_batch
from vit_jax.parallel.placement import Placement, Runtime
from vit_jax.precision import bfloat16, int8
from vit_jax.precision.onnx_graph import graph_of
from vit_jax.precision.processor import warn_if_slower
from vit_jax.runtime import jaxprs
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
    return lambda variables, pixels: _pick(module, pick, variables, preprocessing.normalize(pixels))


def _pick(module: nn.Module, pick: Pick, variables: Any, images: jax.Array) -> jax.Array:
    with at_the_head() as head_inputs:
        outputs, sown = module.apply(variables, images, train=False, mutable="outputs")
    return pick(outputs, sown.get("outputs", {}), head_inputs)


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
        self,
        module: nn.Module,
        weights: Weights,
        preprocessing: Preprocessing,
        fast: bool = True,
        precision: str = "float32",
        batch_size: int = 0,
    ) -> None:
        self.module, self.weights, self.preprocessing = module, weights, preprocessing
        self.precision = precision
        size = sum(array.nbytes for array in weights.values())
        micro_batch = cpu_micro_batch(module, preprocessing.size)
        placement = Placement.choose(Runtime(fast_layers=fast), micro_batch, size)
        placement = dataclasses.replace(placement, batch_size=batch_size)
        if precision == "bfloat16":
            layers = bfloat16.with_bfloat16(placement.layers)
            placement = dataclasses.replace(placement, layers=layers)
        self._placement = placement
        self._forward = functools.cache(
            self._in_int8
            if precision == "int8"
            else functools.partial(forward_of, module, preprocessing, placement)
        )

    @functools.cached_property
    def _placed(self) -> Any:
        weights = bfloat16.rounded(self.weights) if self.precision == "bfloat16" else self.weights
        return self._placement.put_weights(unflatten_dict(weights, sep="/"))

    def run(self, pick: Pick, pixels: Pixels, title: str | None = None) -> np.ndarray:
        warn_if_slower(self.precision, self.weights)
        forward: Any = self._forward(pick)
        if self.precision != "int8":
            return run_over(forward, self._placed, pixels, title)
        read = pixels.pixels if isinstance(pixels, Split) else pixels.__getitem__
        return forward(read, len(pixels), title)

    def identity(self, pick: Pick) -> str:
        """A hash of the very operations and weights that lead to `pick`, so any edit shows."""
        variables = unflatten_dict(self.weights, sep="/")
        pixels = jax.ShapeDtypeStruct((1, *self.preprocessing.size, 3), "uint8")
        whole = jax.make_jaxpr(picked(self.module, self.preprocessing, pick))(variables, pixels)
        needed, used = dce_jaxpr(whole.jaxpr, [True])
        weights = itertools.compress(jax.tree.leaves(variables), used)
        return digest(
            jaxprs.fingerprint(needed, *whole.consts, *weights),
            self.precision != "float32" and (self.precision, int8.signature()),
        )

    def _in_int8(self, pick: Pick) -> int8.Int8Forward:
        def graph() -> Any:
            variables = jax.tree.map(jax.numpy.asarray, unflatten_dict(self.weights, sep="/"))
            function = functools.partial(_pick, self.module, pick, variables)
            return graph_of(function, self.preprocessing, "outputs", "int8")[0]

        return int8.Int8Forward(self.identity(pick), graph)
