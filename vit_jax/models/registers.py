"""Registers (Darcet et al. 2024, arXiv:2309.16588): learned tokens that the head never reads.

A large ViT takes over a few empty patches as scratch space, which spoils its attention maps. Given
tokens of its own for that, it leaves the patches alone.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.blocks import Tokens


class Registers(nn.Module):
    count: int

    @nn.compact
    def __call__(self, x: Tokens) -> Float[Array, "batch more width"]:
        """Appends the registers. They have no position, so only a random start tells them apart."""
        tokens = self.param("tokens", nn.initializers.normal(0.02), (1, self.count, x.shape[-1]))
        return jnp.concatenate([x, jnp.tile(tokens, (x.shape[0], 1, 1))], axis=1)
