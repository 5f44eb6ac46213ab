"""The random resized crop (Szegedy et al. 2015, section 6): a part of the picture, enlarged.

It shows the model each thing at many sizes. The part is cut from the picture at the model's own
size, on the device, so a small one is blurrier than if it were cut from the file.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

MOST_STRETCH = 4 / 3


def random_part(key: PRNGKeyArray, shape: tuple[int, ...], least_area: float) -> Float[Array, "4"]:
    """Top, left, height and width. The stretch is limited to what fits, so no draw is wasted."""
    size, stretch, down, across = jax.random.uniform(key, (4,))
    area = least_area + (1 - least_area) * size
    aspect = jnp.minimum(MOST_STRETCH, 1 / area) ** (2 * stretch - 1)
    height, width = shape[0] * jnp.sqrt(area / aspect), shape[1] * jnp.sqrt(area * aspect)
    return jnp.stack([down * (shape[0] - height), across * (shape[1] - width), height, width])


def enlarged(image: Array, box: Float[Array, "4"]) -> Float[Array, "rows columns 3"]:
    scale = jnp.array(image.shape[:2]) / box[2:]
    pixels = image.astype(jnp.float32)
    return jax.image.scale_and_translate(
        pixels, image.shape, (0, 1), scale, -box[:2] * scale, "linear"
    )
