"""Random changes to training images. They run on the device, as part of the step.

Pixels are floats from 0 to 255. Each example has a key of its own, so what happens to it does not
depend on how the batch is spread over devices.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from vit_jax.data.masks import IGNORED
from vit_jax.data.randaugment import KINDS, Pixels
from vit_jax.messages import InputError

Batch = Float[Array, "batch rows columns channels"]
Targets = Float[Array, "batch ..."]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The config's `augment` keys, which `config/keys.py` explains."""

    crop_padding: int
    flip: str
    randaugment_ops: int
    randaugment_magnitude: float
    erase_probability: float
    mixup_alpha: float
    cutmix_alpha: float
    fill: str
    crop_area: float = 1.0
    most_crop_area: float = 1.0
    colour_jitter: float = 0.0
    greyscale: float = 0.0
    randaugment_kind: str = "deit"
    function: Callable[..., Any] | None = None  # The user's own.
    is_rgb: bool = True  # Other channels have no colours to change.
    moves_targets: bool = False  # Whether they are masks.

    def __call__(
        self, keys: PRNGKeyArray, images: Array, targets: Targets, visits: Int[Array, " batch"]
    ) -> tuple[Batch, Targets]:
        """`visits` goes up by one each time that an example comes round again."""
        images = jax.vmap(self.change_one)(keys, images, visits)
        if self.moves_targets:
            targets = jax.vmap(self.move_mask)(keys, targets, visits)
        if self.function:
            images, targets = jax.vmap(self.change_own)(keys, images, targets)
        if self.mixup_alpha or self.cutmix_alpha:
            # Neighbours in the batch are mixed with each other: they share a device.
            partner = jnp.minimum(jnp.arange(len(images)) ^ 1, len(images) - 1)
            return jax.vmap(self.mix)(keys, images, targets, images[partner], targets[partner])
        return images, targets

    def gentle(self) -> "Augmentation":
        """Gives an augmentation with only the shifts and flips: FixMatch's weak augmentation."""
        return Augmentation(
            crop_padding=self.crop_padding,
            flip=self.flip,
            fill=self.fill,
            moves_targets=self.moves_targets,
            randaugment_ops=0,
            randaugment_magnitude=0.0,
            erase_probability=0.0,
            mixup_alpha=0.0,
            cutmix_alpha=0.0,
        )

    def _moved(self, key: PRNGKeyArray, image: Array, visit: Array, enlarge: Any) -> Array:
        crop_key, flip_key, *_ = jax.random.split(key, 5)
        if self.crop_area < 1:
            areas = self.crop_area, self.most_crop_area
            box = random_part(jax.random.fold_in(crop_key, 1), image.shape, *areas)
            image = enlarge(image, box)
        if self.crop_padding:
            image = random_crop(crop_key, image, self.crop_padding, self.fill == "mirror_grey")
        if self.flip != "none":
            # Alternating shows both views in any two epochs (Jordan 2024, arXiv:2404.00498).
            flip = visit % 2 == 1 if self.flip == "alternate" else jax.random.bernoulli(flip_key)
            image = jnp.where(flip, image[:, ::-1], image)
        if self.flip == "dihedral":
            image = random_turn(jax.random.fold_in(flip_key, 1), image)
        return image

    def move_mask(self, key: PRNGKeyArray, mask: Array, visit: Array) -> Array:
        """Moves a mask as `change_one` moves its image. What comes in from outside has no label."""
        mask = self._moved(key, mask[..., None] - IGNORED, visit, _enlarged_mask) + IGNORED
        if self.randaugment_ops:
            draws = self.randaugment_ops, self.randaugment_magnitude
            mask = KINDS[self.randaugment_kind](
                jax.random.split(key, 5)[2], mask, *draws, is_rgb=False
            )
        return mask[..., 0]

    def change_one(self, key: PRNGKeyArray, image: Array, visit: Array) -> Pixels:
        _, _, ops_key, erase_key, _ = jax.random.split(key, 5)
        image = self._moved(key, image, visit, enlarged).astype(jnp.float32)
        if self.colour_jitter or self.greyscale:
            colour_key = jax.random.fold_in(ops_key, 1)
            image = recoloured(colour_key, image, self.colour_jitter, self.greyscale)
        if self.randaugment_ops:
            draws = self.randaugment_ops, self.randaugment_magnitude
            image = KINDS[self.randaugment_kind](ops_key, image, *draws, is_rgb=self.is_rgb)
        if self.erase_probability:
            image = random_erase(
                erase_key, image, self.erase_probability, self.fill == "mirror_grey"
            )
        return image

    def change_own(self, key: PRNGKeyArray, image: Pixels, target: Array) -> tuple[Pixels, Array]:
        assert self.function
        key = jax.random.fold_in(jax.random.split(key, 5)[2], 2)
        found = (
            self.function(key, image, mask=target)
            if self.moves_targets
            else (self.function(key, image), target)
        )
        if jax.tree.map(jnp.shape, found) != (image.shape, target.shape):
            raise InputError(
                f"augment.function must return an image of the shape that it got, {image.shape}"
                + (", and its mask." if self.moves_targets else ".")
            )
        return found[0].astype(image.dtype), found[1].astype(target.dtype)

    def mix(
        self, key: PRNGKeyArray, image: Pixels, target: Array, other: Pixels, other_target: Array
    ) -> tuple[Pixels, Array]:
        """Mixup (Zhang et al. 2018) blends two images. CutMix (Yun et al. 2019) pastes a box.

        Either way, the label is mixed in the same proportion as the pixels.
        """
        choice_key, fraction_key, box_key = jax.random.split(jax.random.split(key, 5)[4], 3)
        probability = (
            0.5 if self.mixup_alpha and self.cutmix_alpha else float(self.cutmix_alpha > 0)
        )
        cut = jax.random.bernoulli(choice_key, probability)
        alpha = jnp.where(cut, self.cutmix_alpha, self.mixup_alpha)
        fraction = jax.random.beta(fraction_key, alpha, alpha)
        weight = jnp.where(cut, random_box(box_key, image.shape, fraction, 1.0), fraction)
        return image + weight * (other - image), target + weight.mean() * (other_target - target)


def random_crop(key: PRNGKeyArray, image: Array, padding: int, mirror: bool = False) -> Array:
    """Pads with black or with the image's mirror image, and cuts out a window of the old size."""
    top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1)
    margins = ((padding, padding), (padding, padding), (0, 0))
    padded = jnp.pad(image, margins, "reflect" if mirror else "constant")
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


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
    """Gives a mask of a box that covers the fraction `area` of the image, and lies within it."""
    sides = jnp.array(shape[:2])
    size = jnp.minimum(jnp.round(sides * jnp.sqrt(area * jnp.array([aspect, 1 / aspect]))), sides)
    start = jnp.floor(jax.random.uniform(key, (2,)) * (sides - size + 1))
    place = jnp.stack(jnp.indices(shape[:2]), axis=-1) - start[None, None]
    return ((place >= 0) & (place < size[None, None])).all(axis=-1, keepdims=True)


# The random resized crop (Szegedy et al. 2015, section 6): a part of the image, enlarged.
#
# It shows the model each thing at many sizes. This is for images that the device has whole, such as
# CIFAR-10's. Larger ones are cropped on the host, by `crops.py`.


MAX_STRETCH = 4 / 3


def random_part(
    key: PRNGKeyArray, shape: tuple[int, ...], least_area: float, most_area: float = 1.0
) -> Float[Array, "4"]:
    """Draws a crop's top, left, height and width. Its aspect ratio is limited to what fits."""
    size, stretch, down, across = jax.random.uniform(key, (4,))
    area = least_area + (most_area - least_area) * size
    aspect = jnp.minimum(MAX_STRETCH, 1 / area) ** (2 * stretch - 1)
    height, width = shape[0] * jnp.sqrt(area / aspect), shape[1] * jnp.sqrt(area * aspect)
    return jnp.stack([down * (shape[0] - height), across * (shape[1] - width), height, width])


def enlarged(image: Array, box: Float[Array, "4"]) -> Pixels:
    scale = jnp.array(image.shape[:2]) / box[2:]
    pixels = image.astype(jnp.float32)
    return jax.image.scale_and_translate(
        pixels, image.shape, (0, 1), scale, -box[:2] * scale, "linear"
    )


def _enlarged_mask(mask: Array, box: Float[Array, "4"]) -> Array:
    """Takes the nearest pixel. A blend of the classes 2 and 4 would not be the class 3."""
    down, across = (
        (box[axis] + (jnp.arange(n) + 0.5) / n * box[2 + axis]).astype(int)
        for axis, n in enumerate(mask.shape[:2])
    )
    return mask[down][:, across]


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
    cos, sin = (saturation * f(levels[3] * jnp.pi / 2) for f in (jnp.cos, jnp.sin))
    turn = jnp.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
    matrix = np.linalg.inv(TO_YIQ) @ turn @ TO_YIQ
    mean = image.mean(axis=(0, 1)) @ TO_YIQ[0]
    coloured = sum(image[..., c, None] * matrix[None, None, :, c] for c in range(3))
    return jnp.clip(brightness * (mean + contrast * (coloured - mean)), 0, 255)
