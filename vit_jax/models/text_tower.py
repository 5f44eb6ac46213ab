"""Sentences in the space of images (CLIP, arXiv:2103.00020; SigLIP, arXiv:2303.15343).

Two towers are trained so that an image's vector points the way that its caption's does. The one
for text is the ViT's own stack of blocks, with a table of word pieces in place of the patches.
"""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.models.options import EncoderBlock
from vit_jax.models.vit import Images


class TextTower(nn.Module):
    vocabulary: int
    width: int
    depth: int
    num_heads: int
    mlp_ratio: float
    activation: str
    norm_eps: float
    projection: int
    causal: bool  # In CLIP a token sees only those before it, so the last one has seen them all.
    block_cls: Callable[..., nn.Module] = EncoderBlock

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch length"], last: Int[Array, " batch"]
    ) -> Float[Array, "batch projection"]:
        """`last` is the index of the token that stands for each sentence."""
        x = nn.Embed(self.vocabulary, self.width, name="pieces")(tokens)
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        mask = jnp.tri(x.shape[1], dtype=bool)[None, None] if self.causal else None
        for index in range(self.depth):
            fields = (self.num_heads, self.mlp_ratio, self.activation, self.norm_eps)
            x = self.block_cls(*fields, name=f"block_{index}")(x, mask, train=False)
        x = nn.LayerNorm(self.norm_eps, name="norm")(x)
        return nn.Dense(self.projection, name="project")(x[jnp.arange(len(x)), last])


class ZeroShot(nn.Module):
    """A classifier that nobody trained: each column of its head is the vector of a sentence."""

    tower: nn.Module
    num_classes: int

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Float[Array, "batch classes"]:
        x = self.tower(images, train=train)
        x = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        return nn.Dense(self.num_classes, name="head")(x)
