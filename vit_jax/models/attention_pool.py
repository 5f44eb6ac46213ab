"""Attention pooling (Zhai et al. 2022, arXiv:2106.04560, section 3.2), in a class token's place.

A mean counts every patch alike. Here one learned query chooses the patches that matter.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.attention import Attention
from vit_jax.models.blocks import Mlp, Tokens


class AttentionPool(nn.Module):
    num_heads: int
    mlp_ratio: float
    activation: str
    norm_eps: float

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Float[Array, "batch width"]:
        width = x.shape[-1]
        query = jnp.tile(
            self.param("token", nn.initializers.normal(0.02), (1, 1, width)), (x.shape[0], 1, 1)
        )
        # Not called "attn": it is on no residual path, so it must not start at zero as those may.
        y = Attention(width, self.num_heads, name="gather")(query, x, train=train)
        mlp = Mlp(round(width * self.mlp_ratio), self.activation, name="mlp")
        return (y + mlp(nn.LayerNorm(self.norm_eps, name="norm")(y), train=train))[:, 0]
