"""Rotary positions (Su et al. 2021, arXiv:2104.09864), on two axes (Heo et al., arXiv:2403.13298).

Take a query's channels in pairs, as points in a plane, and rotate each pair by an angle in
proportion to the token's position. Do the same to the keys. A dot product sees only the angle
between two points, so a score then depends on how far apart two patches are, and not on where they
lie.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.models.positions import Coords

Heads = Float[Array, "batch tokens heads head_dim"]
BASE = 100.0  # The slowest pair turns about this many times more slowly than the fastest.


def rotated(x: Heads, coords: Coords) -> Heads:
    """Channel c is paired with c + head_dim / 2. Half the pairs follow rows, half columns."""
    half = x.shape[-1] // 2
    quarter = x.shape[-1] // 4
    speeds = (BASE ** -(np.arange(quarter) / quarter)).astype(np.float32)[None, None]
    steps = jnp.float32(jnp.where(coords == -1, 0, coords))  # Learned tokens are not rotated.
    angles = jnp.concatenate([steps[..., :1] * speeds, steps[..., 1:] * speeds], axis=-1)
    cos = jnp.cos(angles)[:, :, None].astype(x.dtype)
    sin = jnp.sin(angles)[:, :, None].astype(x.dtype)
    a = x[..., :half]
    b = x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
