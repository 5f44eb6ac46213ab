"""CLIP's image tower (Radford et al. 2021, arXiv:2103.00020, section 2.4).

The tower is the ViT with one more norm before the blocks, and a projection into the space that it
shares with sentences (`text_tower.py`). SigLIP's tower is just `ViT(pool="attention")`.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.blocks import Mlp, Tokens
from vit_jax.models.options import ViT
from vit_jax.models.vit import Images


class QuickMlp(Mlp):
    def activate(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """A sigmoid in place of GELU's normal distribution. OpenAI's weights were trained so."""
        return x * nn.sigmoid(1.702 * x)


class ClipViT(ViT):
    projection: int = 512

    @nn.compact
    def embed(self, images: Images, *, train: bool) -> Tokens:
        return self.make_norm("first_norm")(super().embed(images, train=train))

    @nn.compact
    def pooled(self, x: Tokens, *, train: bool) -> Float[Array, "batch features"]:
        # With "cls+mean", only the first half is projected.
        pooled = super().pooled(x, train=train)
        projected = nn.Dense(self.projection, use_bias=False, name="project")(
            pooled[:, : self.width]
        )
        return jnp.concatenate([projected, pooled[:, self.width :]], axis=-1)
