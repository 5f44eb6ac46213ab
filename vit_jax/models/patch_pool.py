"""Pooled patches, as in the tokenizer of Hassani et al. 2021 (arXiv:2104.05704).

A linear embedding answers to an edge only where its weights expect it, so a shift of two pixels
gives another token. Here a patch is embedded in smaller parts, all by the same matrix, and each
channel keeps its largest answer. The token then says what is in the patch, and less about where.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float


def largest_of_parts(
    x: Float[Array, "batch part_rows part_columns width"], side: int
) -> Float[Array, "batch rows columns width"]:
    """Returns each channel's maximum over the `side` x `side` parts of each patch."""
    batch, rows, columns, width = x.shape
    x = x.reshape(batch, rows // side, side, columns // side, side, width)
    for axis in (2, 3):  # `x.max` gives the same, with a gradient that is slow on a CPU.
        x = functools.reduce(jnp.maximum, jnp.unstack(x, axis=axis))
    return x
