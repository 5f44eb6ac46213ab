"""Where each token is in the image, for the kinds of position that act inside attention."""

import jax.numpy as jnp
from jaxtyping import Array, Real

# A row and a column, counted in patches. A token that stands for no patch is at (-1, -1).
Coords = Real[Array, "#batch tokens 2"]


def grid_places(rows: int, columns: int, before: int, after: int) -> Coords:
    """Returns the coordinates of `before` learned tokens, the patches, and `after` more tokens."""
    index = jnp.arange(rows * columns)  # The patches come row by row.
    patches = jnp.stack([index // columns, index % columns], axis=-1)
    return jnp.concatenate([jnp.full((before, 2), -1), patches, jnp.full((after, 2), -1)])[None]
