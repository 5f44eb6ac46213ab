"""Sinusoidal positions (Vaswani et al. 2017, section 3.5), along a line and over a grid."""

import numpy as np
from jaxtyping import Array, Float, Real

# Each token's row and column, counted in patches. A token that is no patch is at (-1, -1).
Coords = Real[Array, "#batch tokens 2"]


def sinusoids(length: int, width: int, base: float = 10_000.0) -> Float[np.ndarray, "length width"]:
    """Row p holds sin(p f) and cos(p f) in turn, for frequencies f from 1 down to 1 / base.

    The dot product of two rows depends only on how far apart they are.
    """
    channel = np.arange(width)
    angles = np.arange(length)[:, None] * base ** -(channel // 2 * 2 / width)
    return np.where(channel % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


def grid_sinusoids(
    rows: int, columns: int, width: int, base: float = 0.0
) -> Float[np.ndarray, "patches width"]:
    """Half of the width encodes a patch's row, and half its column."""
    # With a base of 10,000, most channels would be constant over so few positions.
    base = base or float(max(rows, columns))
    down = np.repeat(sinusoids(rows, width // 2, base), columns, axis=0)
    across = np.tile(sinusoids(columns, width - width // 2, base), (rows, 1))
    return np.concatenate([down, across], axis=1)
