"""RandAugment (Cubuk et al. 2020): a few operations drawn at random, all at one strength.

An operation takes a `level` from -1 to 1. At 0 it changes nothing. The colour operations follow
Pillow's definitions, and the ranges are those that DeiT trains with.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Pixels = Float[Array, "rows columns 3"]
FILL = 128.0  # What a geometric operation brings in from outside the image.


def _grey(image: Pixels) -> Array:
    return jnp.round(0.299 * image[..., :1] + 0.587 * image[..., 1:2] + 0.114 * image[..., 2:])


def _enhance(image: Pixels, dull: Array, level: Array) -> Pixels:
    """Moves towards a dull version of the image, or away from it."""
    return jnp.clip(image + 0.9 * level * (image - dull), 0, 255)


def brightness(image: Pixels, level: Array) -> Pixels:
    return _enhance(image, jnp.zeros(()), level)


def colour(image: Pixels, level: Array) -> Pixels:
    return _enhance(image, _grey(image), level)


def contrast(image: Pixels, level: Array) -> Pixels:
    return _enhance(image, jnp.round(_grey(image).mean()), level)


def sharpness(image: Pixels, level: Array) -> Pixels:
    strips = image[:-2] + image[1:-1] + image[2:]
    box = strips[:, :-2] + strips[:, 1:-1] + strips[:, 2:]
    smooth = image.at[1:-1, 1:-1].set(jnp.round((box + 4 * image[1:-1, 1:-1]) / 13))
    return _enhance(image, smooth, level)


def posterize(image: Pixels, level: Array) -> Pixels:
    """Drops up to four low bits."""
    step = 1 << jnp.round(4 * jnp.abs(level)).astype(jnp.int32)
    return image - image % step


def solarize(image: Pixels, level: Array) -> Pixels:
    """Inverts what is brighter than a threshold, which falls as the level rises."""
    return jnp.where(image >= 256 * (1 - jnp.abs(level)), 255 - image, image)


def autocontrast(image: Pixels, _: Array) -> Pixels:
    low, high = image.min(axis=(0, 1), keepdims=True), image.max(axis=(0, 1), keepdims=True)
    return jnp.where(high > low, (image - low) * 255 / jnp.maximum(high - low, 1), image)


def equalize(image: Pixels, _: Array) -> Pixels:
    """Spreads each channel's values so that all levels are about equally common."""

    def channel(values: Array) -> Array:
        levels = values.astype(jnp.int32)
        counts = jnp.bincount(levels.ravel(), length=256)
        step = (levels.size - counts[levels.max()]) // 255
        table = (jnp.cumsum(counts) - counts + step // 2) // jnp.maximum(step, 1)
        return jnp.where(step > 0, jnp.minimum(table, 255)[levels], values)

    return jax.vmap(channel, in_axes=2, out_axes=2)(image)


COLOUR_OPS: tuple[Callable[[Pixels, Array], Pixels], ...] = (
    *(brightness, colour, contrast, sharpness),
    *(posterize, solarize, autocontrast, equalize),
)
GEOMETRIC_OPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")


def warp(image: Pixels, levels: Float[Array, "5"]) -> Pixels:
    """All of GEOMETRIC_OPS in one resampling, about the centre, each at a level of its own."""
    rows, columns, _ = image.shape
    angle, shear_x, shear_y, right, down = levels * jnp.array([jnp.pi / 6, 0.3, 0.3, 0.45, 0.45])
    middle_y, middle_x = (rows - 1) / 2, (columns - 1) / 2
    y, x = jnp.meshgrid(jnp.arange(rows) - middle_y, jnp.arange(columns) - middle_x, indexing="ij")
    from_x = jnp.cos(angle) * x - jnp.sin(angle) * y + shear_x * y + right * columns + middle_x
    from_y = jnp.sin(angle) * x + jnp.cos(angle) * y + shear_y * x + down * rows + middle_y

    def channel(values: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(values, [from_y, from_x], order=1, cval=FILL)

    return jax.vmap(channel, in_axes=2, out_axes=2)(image)


def randaugment(key: PRNGKeyArray, image: Pixels, ops: int, magnitude: float) -> Pixels:
    """Draws `ops` operations. As in DeiT's recipe, each is applied with probability 0.5."""
    count = len(COLOUR_OPS) + len(GEOMETRIC_OPS)
    choice_key, sign_key = jax.random.split(key)
    choices = jax.random.randint(choice_key, (ops,), 0, 2 * count)
    levels = jax.random.rademacher(sign_key, (ops,), jnp.float32) * magnitude / 10

    def recolour(image: Pixels, draw: tuple[Array, Array]) -> tuple[Pixels, None]:
        choice, level = draw  # `switch` takes its last branch for every larger choice.
        branches = [*COLOUR_OPS, lambda image, _: image]
        return jnp.round(jax.lax.switch(choice, branches, image, level)), None

    image, _ = jax.lax.scan(recolour, image, (choices, levels))
    return warp(image, levels @ jax.nn.one_hot(choices - len(COLOUR_OPS), len(GEOMETRIC_OPS)))
