"""Attention pooling (Zhai et al. 2022, arXiv:2106.04560, section 3.2), in a class token's place.

A mean counts every patch alike. Here one learned query chooses the patches that matter.
"""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models import Attention
from vit_jax.models.blocks import Mlp, Tokens


class AttentionPool(nn.Module):
    num_heads: int
    mlp_ratio: float
    activation: str
    make_norm: Callable[[str], nn.Module]  # From a name to the model's kind of norm.

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Float[Array, "batch width"]:
        width = x.shape[-1]
        token = self.param("token", nn.initializers.normal(0.02), (1, 1, width))
        query = jnp.tile(token, (x.shape[0], 1, 1))
        # A layer called "attn" may start at zero (`init.branches`). This attention has no residual
        # connection around it, so it must not, and has another name.
        y = Attention(width, self.num_heads, name="gather")(query, x, train=train)
        mlp = Mlp(round(width * self.mlp_ratio), self.activation, name="mlp")
        return (y + mlp(self.make_norm("norm")(y), train=train))[:, 0]
