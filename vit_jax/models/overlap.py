"""Overlapping patches (Yuan et al. 2021, arXiv:2101.11986, the "soft split" of section 3.1).

Patches cut side by side split an edge between two tokens, and a shift of one pixel changes both.
With a margin from its neighbours, each token sees whole what lies on its border.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float


def with_margins(
    x: Float[Array, "batch rows columns channels"], patch_size: int, margin: int
) -> Float[Array, "batch new_rows new_columns channels"]:
    """Returns a larger image, in which patches of `patch_size + 2 * margin` lie side by side."""
    for axis in (1, 2):
        starts = jnp.arange(0, x.shape[axis], patch_size)
        pixels = starts[:, None] + jnp.arange(-margin, patch_size + margin)[None]
        x = jnp.take(x, pixels.ravel(), axis=axis, mode="clip")  # The edge's pixels repeat.
    return x
