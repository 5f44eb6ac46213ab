"""DINOv3 (Siméoni et al. 2025, arXiv:2508.10104): rotary positions on a picture of fixed extent.

Places are measured from -1 to 1 across the picture, and not in patches. So a larger picture has
the same angles at a finer grain, and none that training never saw.
"""

import jax.numpy as jnp

from vit_jax.models.modern import ModernViT
from vit_jax.models.places import Places


class Dinov3ViT(ModernViT):
    positions: str = "rope"

    def places(self, rows: int, columns: int) -> Places:
        counted = super().places(rows, columns)
        centres = 2 * (counted + 0.5) / jnp.array([[[rows, columns]]]) - 1
        return jnp.where(counted < 0, 0, 2 * jnp.pi * centres)  # Learned tokens are not turned.
