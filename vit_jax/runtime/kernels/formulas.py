"""What each kernel stands for, operation by operation as `models/` has it.

`guard.py` compares a live method with its formula here. After an edit to `models/` the two differ,
and the edit runs. So to change the model, edit `models/` and leave this file alone.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


def attention(
    query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None = None
) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    scores = scores.astype(jnp.float32)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)
    weights = jax.nn.softmax(scores, axis=-1)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def max_pool(x: Array) -> Array:
    return nn.max_pool(x, window_shape=(2, 2), strides=(2, 2))
