"""RandAugment (Cubuk et al. 2020): a few operations drawn at random, all at one strength.

An operation takes a `level` from -1 to 1, where 0 changes nothing. The colour operations follow
Pillow's definitions. There are two kinds: DeiT's, and the paper's own, as in big_vision.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from vit_jax.data.examples import NO_LABEL
from vit_jax.data.indexing import histogram, look_up, resample

Pixels = Float[Array, "rows columns channels"]
Operation = Callable[[Pixels, Array], Pixels]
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
    return jnp.floor(image / step) * step


def solarize(image: Pixels, level: Array) -> Pixels:
    """Inverts what is brighter than a threshold, which falls as the level rises."""
    return jnp.where(image >= 256 * (1 - jnp.abs(level)), 255 - image, image)


def autocontrast(image: Pixels, _: Array) -> Pixels:
    """Stretches each channel to the full range."""
    low = image.min(axis=(0, 1), keepdims=True)
    high = image.max(axis=(0, 1), keepdims=True)
    return jnp.where(high > low, (image - low) * 255 / jnp.maximum(high - low, 1), image)


def equalize(image: Pixels, _: Array) -> Pixels:
    """Spreads each channel's values so that all levels are about equally common."""

    def channel(values: Array) -> Array:
        levels = values.astype(jnp.int32)
        counts = histogram(levels, 256)
        step = (levels.size - look_up(counts, levels.max())) // 255
        table = (jnp.cumsum(counts) - counts + step // 2) // jnp.maximum(step, 1)
        return jnp.where(step > 0, look_up(jnp.minimum(table, 255), levels), values)

    return jax.vmap(channel, in_axes=2, out_axes=2)(image)


COLOUR_OPS: tuple[Operation, ...] = (
    *(brightness, colour, contrast, sharpness),
    *(posterize, solarize, autocontrast, equalize),
)
GEOMETRIC_OPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")


def warp(image: Pixels, levels: Float[Array, "5"]) -> Pixels:
    """Applies all GEOMETRIC_OPS in one resampling about the centre, each at its own level.

    An image of integers is a mask, whose values must not be blended.
    """
    rows, columns, _ = image.shape
    angle, shear_x, shear_y, right, down = levels * jnp.array([jnp.pi / 6, 0.3, 0.3, 0.45, 0.45])
    middle_y = (rows - 1) / 2
    middle_x = (columns - 1) / 2
    y, x = jnp.meshgrid(jnp.arange(rows) - middle_y, jnp.arange(columns) - middle_x, indexing="ij")
    from_x = jnp.cos(angle) * x - jnp.sin(angle) * y + shear_x * y + right * columns + middle_x
    from_y = jnp.sin(angle) * x + jnp.cos(angle) * y + shear_y * x + down * rows + middle_y
    order, fill = (0, NO_LABEL) if jnp.issubdtype(image.dtype, jnp.integer) else (1, FILL)
    return resample(image, from_y, from_x, order, fill)


def randaugment(
    key: PRNGKeyArray, image: Pixels, ops: int, magnitude: float, *, is_rgb: bool = True
) -> Pixels:
    """Draws `ops` operations. As in DeiT's recipe, each is applied with probability 0.5."""
    count = len(COLOUR_OPS) + len(GEOMETRIC_OPS)
    choice_key, sign_key = jax.random.split(key)
    choices = jax.random.randint(choice_key, (ops,), 0, 2 * count)
    levels = jax.random.rademacher(sign_key, (ops,), jnp.float32) * magnitude / 10
    if is_rgb:
        image = _in_turn(COLOUR_OPS, image, choices, levels)
    return warp(image, levels @ jax.nn.one_hot(choices - len(COLOUR_OPS), len(GEOMETRIC_OPS)))


def _in_turn(operations: Sequence[Operation], image: Pixels, choices: Array, each: Array) -> Pixels:
    """Applies each chosen operation with its own argument. A larger choice changes nothing."""

    def apply(image: Pixels, draw: tuple[Array, Array]) -> tuple[Pixels, None]:
        branches = [*operations, lambda image, _: image]
        return jnp.round(jax.lax.switch(draw[0], branches, image, draw[1])), None

    return jax.lax.scan(apply, image, (choices, each))[0]


# The paper's own RandAugment has three more operations, and applies every one that it draws.


# Fractions of the image's side, at a magnitude of 10.
CUTOUT = 80 / 224
TRANSLATION = 100 / 224


def original_operations(magnitude: float) -> list[Operation]:
    """Returns the operations that move no pixel. Each takes a random point, which Cutout uses.

    Here the magnitude is not a strength: at 5, the first four operations change nothing.
    """
    m = magnitude / 10

    def at(operation: Operation, level: float) -> Operation:
        return lambda image, _: operation(image, jnp.float32(level))

    def cutout(image: Pixels, centre: Float[Array, "2"]) -> Pixels:
        def is_covered(side: int, middle: Array) -> Array:
            return jnp.abs((jnp.arange(side) + 0.5) / side - middle) < m * CUTOUT / 2

        down = is_covered(image.shape[0], centre[0])
        across = is_covered(image.shape[1], centre[1])
        return jnp.where(down[:, None, None] & across[None, :, None], FILL, image)

    return [
        *(at(operation, 2 * m - 1) for operation in (brightness, colour, contrast, sharpness)),
        at(posterize, 2 - int(4 * m) / 4),  # The paper sets how many bits are kept.
        at(solarize, 1 - m),
        autocontrast,
        equalize,
        lambda image, _: 255 - image,
        lambda image, _: jnp.where(image < 128, image + int(110 * m), image),  # SolarizeAdd.
        cutout,
    ]


def original_randaugment(
    key: PRNGKeyArray, image: Pixels, ops: int, magnitude: float, *, is_rgb: bool = True
) -> Pixels:
    """Draws `ops` operations, and applies them all."""
    operations = original_operations(magnitude)
    choice_key, sign_key, point_key = jax.random.split(key, 3)
    choices = jax.random.randint(choice_key, (ops,), 0, len(operations) + len(GEOMETRIC_OPS))
    if is_rgb:
        image = _in_turn(operations, image, choices, jax.random.uniform(point_key, (ops, 2)))
    levels = jax.random.rademacher(sign_key, (ops,), jnp.float32) * magnitude / 10
    levels = levels @ jax.nn.one_hot(choices - len(operations), len(GEOMETRIC_OPS))
    return warp(image, levels.at[3:].multiply(TRANSLATION / 0.45))


KINDS = {"deit": randaugment, "original": original_randaugment}
