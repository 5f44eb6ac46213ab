"""What a trained model attends to, taken from its real forward pass."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError


class NoAttention(InputError):
    """The model has no attention weights that can be drawn on its image."""


@dataclasses.dataclass(frozen=True)
class ImageAttention:
    weights: np.ndarray  # [layers, heads, queries, keys]
    readout: np.ndarray  # [tokens]: each token's weight in what the head reads.
    patches: np.ndarray  # [rows, columns]: which token each patch is.

    def on_grid(self, weights: np.ndarray) -> np.ndarray:
        """Returns how much the tokens that the head reads attend to each patch, [rows, columns]."""
        return (self.readout @ weights)[self.patches]


def rollout(weights: np.ndarray) -> np.ndarray:
    """How much of each input token reaches each output (Abnar and Zuidema 2020, section 3).

    `weights` is [layers, heads, queries, keys]. The residual path carries a token past its
    block's attention, so half of each layer's mixing is the identity.
    """
    flow = identity = np.eye(weights.shape[-1])
    for layer in weights:
        flow = (layer.mean(axis=0) + identity) / 2 @ flow
    return flow


def traced(model: Classifier, variables: Any, images: Any, swap: Any = None) -> dict[str, Any]:
    """Runs the model, and returns its outputs, what it sowed, and each block's output.

    "first" is the first block's input, and "last" the last block's output. `swap` may replace
    either one.
    """
    swap = swap or {}
    found: dict[str, Any] = {"blocks": []}
    blocks = model.backbone.blocks

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        is_block = context.method_name == "__call__" and context.module.path in blocks
        index = blocks.index(context.module.path) if is_block else None
        if index == 0 and "first" not in found:
            found["first"] = args[0]
            args = (swap.get("first", args[0]), *args[1:])
        output = method(*args, **kwargs)
        if context.method_name == "add_positions" and args:
            found["placing"] = args[0], output
        if index is not None:  # A subclass's call ends after its parent's, and replaces it.
            found["blocks"] = [*found["blocks"][:index], output]
        if index == len(blocks) - 1:
            found["last"] = output
            return swap.get("last", output)
        return output

    with nn.intercept_methods(intercept):
        outputs, sown = model.module.apply(variables, images, train=False, mutable="intermediates")
    return found | {"outputs": outputs, "sown": sown.get("intermediates", {})}


def _covering(x: jax.Array, grid: Any) -> np.ndarray:
    """Returns, for each patch of the first block, the token of the map `x` that covers it."""
    down, across = (np.arange(n) * m // n for n, m in zip(grid, x.shape[1:3], strict=True))
    return (down[:, None] * x.shape[2] + across).ravel()


def as_tokens(model: Classifier, x: jax.Array) -> jax.Array:
    """Returns a block's input or output as tokens. A map is enlarged to the first block's grid."""
    if x.ndim != 4:
        return x
    return x.reshape(len(x), -1, x.shape[-1])[:, _covering(x, model.backbone.grid)]


def attention_in(model: Classifier, found: dict[str, Any]) -> jax.Array:
    """Returns the attention weights that `traced` found, as [layers, heads, queries, keys]."""

    def on_first_grid(weights: jax.Array, x: jax.Array) -> jax.Array:
        if x.ndim != 4 or weights.shape[-1] != x.shape[1] * x.shape[2]:
            return weights
        tokens = _covering(x, model.backbone.grid)  # A key's patches share its weight.
        return weights[:, :, tokens][..., tokens] / np.bincount(tokens)[tokens][None, None, None]

    layers = [
        on_first_grid(weights, output)
        for block, output in zip(model.backbone.blocks, found["blocks"], strict=True)
        for path, sown in flatten_dict(found["sown"]).items()
        if path[: len(block)] == block and path[-1] == "attention"
        for weights in sown
    ]
    have_one_shape = len({x.shape for x in layers}) == 1
    if not have_one_shape or layers[0].shape[2:] != layers[0].shape[-1:] * 2:
        raise NoAttention(
            f"This {type(model.module).__name__} has no attention to draw. Each block must call "
            'self.sow("intermediates", "attention", weights), with weights of the same shape.'
        )
    return jnp.concatenate(layers)


def patch_tokens(model: Classifier) -> np.ndarray:
    """Returns each patch's token, [rows, columns]. Only those tokens depend on the image."""
    if not (grid := model.backbone.grid):
        raise NoAttention("This model has no grid of patches, to draw attention on.")
    noise = np.random.default_rng(0).normal(size=(2, *model.preprocessing.shape))
    embed = jax.jit(lambda v, x: as_tokens(model, traced(model, v, x)["first"]))
    tokens = embed(model.variables, np.float32(noise))
    varying = np.flatnonzero((np.array(tokens[0]) != np.array(tokens[1])).any(axis=-1))
    if len(varying) < grid[0] * grid[1]:
        raise NoAttention("This model does not have a token for each patch, to draw attention on.")
    return varying[-grid[0] * grid[1] :].reshape(grid)


def image_attention(model: Classifier, pixels: np.ndarray) -> list[ImageAttention]:
    """Returns the attention for each image. The images have been through `preprocessing.fit`."""

    @jax.jit
    def look(variables: Any, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        images = model.preprocessing.normalize(image[None])
        found = traced(model, variables, images)
        weights = attention_in(model, found)

        def outputs(tokens: jax.Array) -> jax.Array:
            return jnp.sin(traced(model, variables, images, {"last": tokens})["outputs"]).sum()

        # The head reads the tokens on which its outputs have a gradient.
        gradients = as_tokens(model, jax.grad(outputs)(found["last"]))[0]
        return weights, (gradients != 0).any(axis=-1)

    variables = jax.device_put(model.variables)
    seen = [jax.device_get(look(variables, image)) for image in pixels]
    patches = patch_tokens(model)
    first_weights, is_read = seen[0]
    # A class token counts as much as all the patches together. If no token is read, all count.
    readout = is_read.astype(float) if is_read.any() else np.ones(len(is_read))
    readout[patches] /= max(readout[patches].sum(), 1)
    if first_weights.shape[-1] != len(readout):
        raise NoAttention("This model's attention is not between all of its tokens.")
    return [ImageAttention(weights, readout / readout.sum(), patches) for weights, _ in seen]


def mean_distance(attention: ImageAttention, stride: int) -> np.ndarray:
    """How many pixels away each head looks, [layers, heads] (ViT paper, figure 7)."""
    coords = np.indices(attention.patches.shape).reshape(2, -1).T * stride
    tokens = attention.patches.ravel()
    distances = np.linalg.norm(coords[:, None] - coords[None], axis=-1)
    weights = attention.weights[:, :, tokens][..., tokens]
    return (weights * distances).sum(axis=(2, 3)) / np.maximum(weights.sum(axis=(2, 3)), 1e-12)
