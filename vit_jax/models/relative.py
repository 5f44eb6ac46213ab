"""Relative positions: a learned bias on each score, by where the key lies as seen from the query.

    softmax(Q K^T / sqrt(head_dim) + B) V        (Liu et al. 2021, arXiv:2103.14030, equation 4)

Like a convolution's weights, B is the same all over the image. Unlike in that paper, B starts
out favouring near patches, which the model may unlearn.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.models.positions import Coords

REACH = 7  # Offsets past this many patches share an entry, so the table fits any image size.
SIDE = 2 * REACH + 1


def near_first(_: jax.Array, shape: tuple[int, int]) -> Array:
    """Each head favours one side of the query, and the later heads look further."""
    heads = np.arange(shape[1])
    angles = 2 * np.pi * heads / shape[1]
    slopes = 2.0 ** (1 - 2 * heads / shape[1])
    centres = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
    offsets = np.indices((SIDE, SIDE)).reshape(2, -1).T - REACH
    distances = np.linalg.norm(offsets[:, None] - centres[None], axis=-1)
    return jnp.asarray(np.vstack([-slopes * (distances - 1), np.zeros(shape[1])]), jnp.float32)


class RelativeBias(nn.Module):
    num_heads: int

    @nn.compact
    def __call__(self, coords: Coords) -> Float[Array, "#batch heads tokens tokens"]:
        # The last entry is for every pair in which a token is no patch.
        table = self.param("table", near_first, (SIDE**2 + 1, self.num_heads))
        offsets = jnp.clip(coords[:, None] - coords[:, :, None], -REACH, REACH) + REACH
        patch = coords[..., 0] >= 0
        entries = jnp.where(
            patch[:, None] & patch[:, :, None], offsets[..., 0] * SIDE + offsets[..., 1], SIDE**2
        )
        return jnp.take(table, entries, axis=0, mode="clip").transpose(0, 3, 1, 2)
