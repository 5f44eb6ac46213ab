"""Patch dropout (Liu et al. 2022, arXiv:2208.07220): train on a random part of each image.

The tokens are really gone, not zeroed, so a step costs that much less. Each keeps its position.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray


def kept_tokens(
    key: PRNGKeyArray, batch: int, before: int, patches: int, after: int, rate: float
) -> Int[Array, "batch kept"]:
    """Which tokens each example keeps, in their order. The learned ones at both ends all stay."""
    count = max(1, round(patches * (1 - rate)))
    chosen = jnp.sort(jax.lax.top_k(jax.random.uniform(key, (batch, patches)), count)[1])
    first, last = jnp.arange(before), before + patches + jnp.arange(after)
    return jnp.concatenate(
        [jnp.tile(first, (batch, 1)), before + chosen, jnp.tile(last, (batch, 1))], 1
    )
