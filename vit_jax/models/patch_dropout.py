"""Patch dropout (Liu et al. 2022, arXiv:2208.07220): train on a random part of each image.

The tokens are really gone, not zeroed, so a step costs that much less. Each keeps its position.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray


def kept_tokens(
    key: PRNGKeyArray, batch: int, before: int, patches: int, after: int, rate: float
) -> Int[Array, "batch kept"]:
    """Returns the tokens that each example keeps, in order. All the learned tokens stay."""
    count = max(1, round(patches * (1 - rate)))
    _, chosen = jax.lax.top_k(jax.random.uniform(key, (batch, patches)), count)
    first = jnp.tile(jnp.arange(before), (batch, 1))
    last = jnp.tile(before + patches + jnp.arange(after), (batch, 1))
    return jnp.concatenate([first, before + jnp.sort(chosen), last], axis=1)
