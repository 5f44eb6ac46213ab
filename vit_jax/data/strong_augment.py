"""Changes to training images beyond a shift and a flip: mixing, erasing, zooming and colours."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from vit_jax.data.randaugment import KINDS
from vit_jax.messages import InputError

Pixels = Float[Array, "rows columns channels"]


def distorted(key: PRNGKeyArray, image: Pixels, options: Any) -> Pixels:
    """Applies the colour jitter, RandAugment and erasing that an `Augmentation` asks for."""
    _, _, ops_key, erase_key, _ = jax.random.split(key, 5)
    if options.colour_jitter or options.greyscale:
        colour_key = jax.random.fold_in(ops_key, 1)
        image = recoloured(colour_key, image, options.colour_jitter, options.greyscale)
    if options.randaugment_ops:
        draws = (options.randaugment_ops, options.randaugment_magnitude)
        image = KINDS[options.randaugment_kind](ops_key, image, *draws, is_rgb=options.is_rgb)
    if options.erase_probability:
        is_grey = options.fill == "mirror_grey"
        image = random_erase(erase_key, image, options.erase_probability, is_grey)
    return image


def mixed(
    keys: PRNGKeyArray, images: Array, targets: Array, mixup_alpha: float, cutmix_alpha: float
) -> tuple[Array, Array]:
    """Mixup (Zhang et al. 2018) blends two images. CutMix (Yun et al. 2019) pastes a box.

    Either way, the label is mixed in the same proportion as the pixels.
    """
    cut_probability = 0.5 if mixup_alpha and cutmix_alpha else float(cutmix_alpha > 0)

    def mix(
        key: PRNGKeyArray, image: Pixels, target: Array, other: Pixels, other_target: Array
    ) -> tuple[Pixels, Array]:
        choice_key, fraction_key, box_key = jax.random.split(jax.random.split(key, 5)[4], 3)
        cut = jax.random.bernoulli(choice_key, cut_probability)
        alpha = jnp.where(cut, cutmix_alpha, mixup_alpha)
        fraction = jax.random.beta(fraction_key, alpha, alpha)
        weight = jnp.where(cut, random_box(box_key, image.shape, fraction, 1.0), fraction)
        return image + weight * (other - image), target + weight.mean() * (other_target - target)

    # Neighbours in the batch are mixed with each other, since they share a device.
    partner = jnp.minimum(jnp.arange(len(images)) ^ 1, len(images) - 1)
    return jax.vmap(mix)(keys, images, targets, images[partner], targets[partner])


def by_function(
    function: Callable[..., Any], keys: PRNGKeyArray, images: Array, targets: Array
) -> tuple[Array, Array]:
    """Changes each image and its target by the user's `augment.function`."""

    def change(key: PRNGKeyArray, image: Array, target: Array) -> Any:
        key = jax.random.fold_in(jax.random.split(key, 5)[2], 2)
        found = function(key, image, target)
        if jax.tree.map(jnp.shape, found) != (image.shape, target.shape):
            raise InputError(
                "augment.function must return an image of the shape that it was given, "
                f"{image.shape}, and also the mask if it was given one."
            )
        return found[0].astype(image.dtype), found[1].astype(target.dtype)

    return jax.vmap(change)(keys, images, targets)


def random_turn(key: PRNGKeyArray, image: Array) -> Array:
    """With the mirror, gives each of a square's 8 symmetries equally often, or an oblong's 4."""
    upside_down, transposed = jax.random.bernoulli(key, shape=(2,))
    image = jnp.where(upside_down, image[::-1], image)
    is_square = image.shape[0] == image.shape[1]
    return jnp.where(transposed, image.swapaxes(0, 1), image) if is_square else image


def random_erase(key: PRNGKeyArray, image: Pixels, probability: float, grey: bool) -> Pixels:
    """Fills a box of 2% to 33% of the image with noise or grey (Zhong et al. 2020)."""
    shape_key, box_key, noise_key = jax.random.split(key, 3)
    draw, area, aspect = jax.random.uniform(shape_key, (3,))
    box = random_box(box_key, image.shape, 0.02 + 0.31 * area, 3.3 ** (2 * aspect - 1))
    fill = 128 if grey else jax.random.bits(noise_key, image.shape, jnp.uint8)
    return jnp.where(box & (draw < probability), fill, image)


def random_box(
    key: PRNGKeyArray, shape: tuple[int, ...], area: Array, aspect: Array | float
) -> Bool[Array, "rows columns 1"]:
    """Returns a mask of a box that covers the fraction `area` of the image, and lies within it."""
    sides = jnp.array(shape[:2])
    size = jnp.minimum(jnp.round(sides * jnp.sqrt(area * jnp.array([aspect, 1 / aspect]))), sides)
    start = jnp.floor(jax.random.uniform(key, (2,)) * (sides - size + 1))
    offset = jnp.stack(jnp.indices(shape[:2]), axis=-1) - start[None, None]
    return ((offset >= 0) & (offset < size[None, None])).all(axis=-1, keepdims=True)


# The random resized crop (Szegedy et al. 2015, section 6): a part of the image, enlarged.
#
# The crop shows the model each thing at many sizes. This one is for images that the device has
# whole, such as CIFAR-10's. Larger ones are cropped on the host, by `crops.py`.


MAX_STRETCH = 4 / 3


def random_part(
    key: PRNGKeyArray, shape: tuple[int, ...], least_area: float, most_area: float = 1.0
) -> Float[Array, "4"]:
    """Draws a crop's top, left, height and width. Its aspect ratio is limited to what fits."""
    size, stretch, down, across = jax.random.uniform(key, (4,))
    area = least_area + (most_area - least_area) * size
    aspect = jnp.minimum(MAX_STRETCH, 1 / area) ** (2 * stretch - 1)
    height = shape[0] * jnp.sqrt(area / aspect)
    width = shape[1] * jnp.sqrt(area * aspect)
    return jnp.stack([down * (shape[0] - height), across * (shape[1] - width), height, width])


def enlarged(image: Array, box: Float[Array, "4"]) -> Pixels:
    scale = jnp.array(image.shape[:2]) / box[2:]
    pixels = image.astype(jnp.float32)
    return jax.image.scale_and_translate(
        pixels, image.shape, (0, 1), scale, -box[:2] * scale, "linear"
    )


# Colour jitter and greyscale (Chen et al. 2020, arXiv:2002.05709, section 3).
#
# Two crops of one image have the same colours, which is enough to match them. With the colours
# changed, a model has to match them by what they show. Every change here is linear, so together
# they are one 3x3 matrix, and one pass over the pixels.


JITTER_PROBABILITY = 0.8
# Luma, and two axes of colour on which a change of hue is a rotation.
TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]], "f")


def recoloured(
    key: PRNGKeyArray, image: Pixels, strength: float, grey_probability: float
) -> Pixels:
    """Brightness, contrast and saturation change by up to `strength`, hue by a quarter of it."""
    draws = jax.random.uniform(key, (6,))
    levels = (2 * draws[:4] - 1) * strength * (draws[4] < JITTER_PROBABILITY)
    brightness, contrast, saturation = 1 + levels[:3]
    saturation *= draws[5] >= grey_probability
    cos = saturation * jnp.cos(levels[3] * jnp.pi / 2)
    sin = saturation * jnp.sin(levels[3] * jnp.pi / 2)
    turn = jnp.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
    matrix = np.linalg.inv(TO_YIQ) @ turn @ TO_YIQ
    mean = image.mean(axis=(0, 1)) @ TO_YIQ[0]
    coloured = sum(image[..., c, None] * matrix[None, None, :, c] for c in range(3))
    return jnp.clip(brightness * (mean + contrast * (coloured - mean)), 0, 255)
