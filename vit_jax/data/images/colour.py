"""Colour jitter and greyscale (Chen et al. 2020, arXiv:2002.05709, section 3).

Two crops of one picture have the same colours, which is enough to match them. With the colours
changed, a model has to match them by what they show. Every change here is linear, so together they
are one 3x3 matrix, and one pass over the pixels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from vit_jax.data.images.randaugment import Pixels

JITTER_CHANCE = 0.8
# Luma, and two axes of colour on which a change of hue is a rotation.
TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]], "f")


def recoloured(key: PRNGKeyArray, image: Pixels, strength: float, grey_chance: float) -> Pixels:
    """Brightness, contrast and saturation change by up to `strength`, hue by a quarter of it."""
    draws = jax.random.uniform(key, (6,))
    levels = (2 * draws[:4] - 1) * strength * (draws[4] < JITTER_CHANCE)
    brightness, contrast, saturation = 1 + levels[:3]
    saturation *= draws[5] >= grey_chance
    cos, sin = (saturation * f(levels[3] * jnp.pi / 2) for f in (jnp.cos, jnp.sin))
    turn = jnp.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
    matrix = np.linalg.inv(TO_YIQ) @ turn @ TO_YIQ
    mean = image.mean(axis=(0, 1)) @ TO_YIQ[0]
    coloured = sum(image[..., c, None] * matrix[None, None, :, c] for c in range(3))
    return jnp.clip(brightness * (mean + contrast * (coloured - mean)), 0, 255)
