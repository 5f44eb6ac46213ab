"""DINOv3 (Siméoni et al. 2025, arXiv:2508.10104): rotary positions on an image of fixed extent.

Coordinates are measured from -1 to 1 across the image, and not in patches. So a larger image has
the same angles at a finer grain, and none that training never saw.
"""

import jax.numpy as jnp

from vit_jax.models.options import ViT
from vit_jax.models.positions import Coords


class Dinov3ViT(ViT):
    positions: str = "rope"

    def token_coords(self, rows: int, columns: int) -> Coords:
        counted = super().token_coords(rows, columns)
        centres = 2 * (counted + 0.5) / jnp.array([[[rows, columns]]]) - 1
        return jnp.where(counted < 0, 0, 2 * jnp.pi * centres)  # Learned tokens are not rotated.
