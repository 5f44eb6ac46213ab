"""What a trained model attends to, taken from its real forward pass."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.data.special_tokens import SOS
from vit_jax.inference import Classifier
from vit_jax.inference.translator import Translator
from vit_jax.messages import InputError
from vit_jax.models import EncoderBlock, ViT, specs


@dataclasses.dataclass(frozen=True)
class ImageAttention:
    weights: np.ndarray  # [layers, heads, queries, keys]
    readout: np.ndarray  # [tokens]: each token's share in what the head reads.
    grid: tuple[int, int]

    def on_grid(self, weights: np.ndarray) -> np.ndarray:
        """From [queries, keys] to how much the tokens that the head reads take from each patch."""
        return (self.readout @ weights)[-self.grid[0] * self.grid[1] :].reshape(self.grid)


def rollout(weights: np.ndarray) -> np.ndarray:
    """How much of each input token reaches each output (Abnar and Zuidema 2020, section 3).

    `weights` is [layers, heads, queries, keys]. The residual path carries a token past its
    block's attention, so half of each layer's mixing is the identity.
    """
    flow = identity = np.eye(weights.shape[-1])
    for layer in weights:
        flow = (layer.mean(axis=0) + identity) / 2 @ flow
    return flow


def require_vit(model: Classifier) -> ViT:
    """The model's module, set to compute every token."""
    if not isinstance(model.module, ViT):
        raise InputError(
            f"This model is a {type(model.module).__name__}, which has no attention to draw. "
            "Choose a ViT or a hybrid."
        )
    return model.module.clone(skip_unread=False)


def image_attention(model: Classifier, pixels: np.ndarray) -> list[ImageAttention]:
    """For each of a batch of pictures that have been through `preprocessing.fit`."""
    vit = require_vit(model)

    @jax.jit
    def weights(variables: Any, picture: jax.Array) -> jax.Array:
        images = model.preprocessing.normalize(picture[None])
        sown: Any = vit.apply(variables, images, train=False, mutable="intermediates")[1]
        blocks = [sown["intermediates"][f"block_{index}"] for index in range(vit.depth)]
        return jnp.concatenate([block["attn"]["attention"][0] for block in blocks])

    grid = specs.patch_grid(vit, model.preprocessing.size)
    special, patches = ("cls" in vit.pool) + vit.distill_token, grid[0] * grid[1]
    readout = np.array([1.0] * special + [("mean" in vit.pool) / patches] * patches)
    variables = jax.device_put(model.variables)
    maps = (np.asarray(weights(variables, picture)) for picture in pixels)
    return [ImageAttention(each, readout / readout.sum(), grid) for each in maps]


def class_map(model: Classifier, pixels: np.ndarray, labels: Any, steps: int = 16) -> np.ndarray:
    """[pictures, rows, columns]: each patch's evidence for the label that goes with its picture.

    Attention is the same whichever class is asked about, so this uses integrated gradients
    (Sundararajan et al. 2017). The tokens are faded in from those of a blank picture, and each gets
    its share of the rise in the class's lead.
    """
    vit = require_vit(model)

    def with_tokens(variables: Any, images: jax.Array, tokens: Any) -> tuple[Any, Any]:
        """The logits, with `tokens` put into the first block; and what would have gone there."""
        seen: list[jax.Array] = []

        def swap(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, EncoderBlock) and not seen:
                seen.append(args[0])
                args = args if tokens is None else (tokens, *args[1:])
            return method(*args, **kwargs)

        with nn.intercept_methods(swap):
            return vit.apply(variables, images, train=False), seen[0]

    @jax.jit
    def evidence(variables: Any, picture: jax.Array, label: jax.Array) -> jax.Array:
        images = model.preprocessing.normalize(picture[None])
        real, blank = (with_tokens(variables, x, None)[1] for x in (images, 0 * images))

        def lead(tokens: jax.Array) -> jax.Array:
            logits = with_tokens(variables, images, tokens)[0][0]
            return logits[label] - jax.nn.logsumexp(logits.at[label].set(-jnp.inf))

        shares = (jnp.arange(steps) + 0.5) / steps
        slopes = jax.lax.map(lambda share: jax.grad(lead)(blank + share * (real - blank)), shares)
        return (slopes.mean(axis=0) * (real - blank)).sum(axis=-1)[0]

    rows, columns = specs.patch_grid(vit, model.preprocessing.size)
    variables = jax.device_put(model.variables)
    tokens = np.stack([evidence(variables, *pair) for pair in zip(pixels, labels, strict=True)])
    return tokens[:, -rows * columns :].reshape(-1, rows, columns)


def mean_distance(attention: ImageAttention, stride: int) -> np.ndarray:
    """How many pixels away each head looks, [layers, heads] (ViT paper, figure 7)."""
    places = np.indices(attention.grid).reshape(2, -1).T * stride
    distances = np.linalg.norm(places[:, None] - places[None], axis=-1)
    weights = attention.weights[..., -len(places) :, -len(places) :]
    return (weights * distances).sum(axis=(2, 3)) / weights.sum(axis=(2, 3))


def cross_attention(model: Translator, source: list[int], target: list[int]) -> np.ndarray:
    """[layers, heads, target, source]: where the decoder looks as it writes each token."""

    @jax.jit
    def weights(variables: Any, source: jax.Array, inputs: jax.Array) -> jax.Array:
        sown = model.module.apply(variables, source, inputs, train=False, mutable="intermediates")[
            1
        ]
        blocks = [sown["intermediates"][f"decoder_{index}"] for index in range(model.module.depth)]
        return jnp.concatenate([block["cross"]["attention"][0] for block in blocks])

    return np.asarray(weights(model.variables, np.array([source]), np.array([[SOS, *target[:-1]]])))
