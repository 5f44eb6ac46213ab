"""Pooled patches, as in the tokenizer of Hassani et al. 2021 (arXiv:2104.05704).

A linear embedding answers to an edge only where its weights expect it, so a shift of two pixels
gives another token. Here a patch is embedded in smaller parts, all by the same matrix, and each
channel keeps its largest answer. The token then says what is in the patch, and less about where.
"""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.blocks import Tokens
from vit_jax.models.overlap import with_margins
from vit_jax.models.stems import Maps, WhitenPatches


def embed_in_parts(vit: Any, x: Maps) -> Tokens:
    """`ViT.embed_patches` for patches that are pooled from parts, or that overlap, or both."""
    side = vit.patch_size // vit.patch_pool
    if vit.patch_overlap:
        x = with_margins(x, side, vit.patch_overlap)
        side += 2 * vit.patch_overlap
    if vit.whiten:
        x = WhitenPatches(side, name="whiten")(x)
    part = (side, side)
    x = nn.Conv(vit.width, part, strides=part, padding="VALID", name="patches")(x)
    if vit.patch_pool > 1:
        x = largest_of_parts(x, vit.patch_pool)
    return x.reshape(x.shape[0], x.shape[1] * x.shape[2], vit.width)


def largest_of_parts(
    x: Float[Array, "batch part_rows part_columns width"], side: int
) -> Float[Array, "batch rows columns width"]:
    """Returns each channel's maximum over the `side` x `side` parts of each patch."""
    batch, rows, columns, width = x.shape
    x = x.reshape(batch, rows // side, side, columns // side, side, width)
    for axis in (2, 3):  # `x.max` gives the same, with a gradient that is slow on a CPU.
        x = functools.reduce(jnp.maximum, jnp.unstack(x, axis=axis))
    return x
