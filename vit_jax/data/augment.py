"""Random changes to training images. They run on the device, as part of the step.

Pixels are floats from 0 to 255. Each example has a key of its own, so what happens to it does not
depend on how the batch is spread over devices.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

Batch = Float[Array, "batch rows columns channels"]
Targets = Float[Array, "batch ..."]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The config's `augment` keys, which `config/image_keys.py` explains."""

    crop_padding: int
    flip: str
    randaugment_ops: int = 0
    randaugment_magnitude: float = 0.0
    erase_probability: float = 0.0
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    fill: str = "black_noise"
    crop_area: float = 1.0
    most_crop_area: float = 1.0
    colour_jitter: float = 0.0
    greyscale: float = 0.0
    randaugment_kind: str = "deit"
    function: Callable[..., Any] | None = None  # The user's own.
    is_rgb: bool = True  # Other channels have no colours to change.

    def __call__(
        self, keys: PRNGKeyArray, images: Array, targets: Targets, visits: Int[Array, " batch"]
    ) -> tuple[Batch, Targets]:
        """Changes a batch. `visits` goes up by one each time that an example comes round again."""
        images = jax.vmap(self.change_one)(keys, images, visits)
        targets = jax.vmap(self.change_target)(keys, targets, visits)
        if self.function:
            images, targets = _strong().by_function(self.call_function, keys, images, targets)
        if self.mixup_alpha or self.cutmix_alpha:
            return _strong().mixed(keys, images, targets, self.mixup_alpha, self.cutmix_alpha)
        return images, targets

    def gentle(self) -> Self:
        """Returns an augmentation with only the shifts and flips: FixMatch's weak augmentation."""
        return type(self)(self.crop_padding, self.flip, fill=self.fill)

    def moved(self, key: PRNGKeyArray, image: Array, visit: Array, enlarge: Any = None) -> Array:
        """Crops and flips one image. `enlarge` replaces the resizing of a crop."""
        crop_key, flip_key, *_ = jax.random.split(key, 5)
        if self.crop_area < 1:
            areas = (self.crop_area, self.most_crop_area)
            box = _strong().random_part(jax.random.fold_in(crop_key, 1), image.shape, *areas)
            image = (enlarge or _strong().enlarged)(image, box)
        if self.crop_padding:
            image = random_crop(crop_key, image, self.crop_padding, self.fill == "mirror_grey")
        if self.flip != "none":
            # Alternating shows both views in any two epochs (Jordan 2024, arXiv:2404.00498).
            flip = visit % 2 == 1 if self.flip == "alternate" else jax.random.bernoulli(flip_key)
            image = jnp.where(flip, image[:, ::-1], image)
        if self.flip == "dihedral":
            image = _strong().random_turn(jax.random.fold_in(flip_key, 1), image)
        return image

    def change_one(self, key: PRNGKeyArray, image: Array, visit: Array) -> Array:
        image = self.moved(key, image, visit).astype(jnp.float32)
        if self.colour_jitter or self.greyscale or self.randaugment_ops or self.erase_probability:
            image = _strong().distorted(key, image, self)
        return image

    def change_target(self, key: PRNGKeyArray, target: Array, visit: Array) -> Array:
        """Returns the target of a changed image. A crop or a flip leaves a class as it is."""
        return target

    def call_function(self, key: PRNGKeyArray, image: Array, target: Array) -> tuple[Array, Array]:
        assert self.function
        return self.function(key, image), target


def random_crop(key: PRNGKeyArray, image: Array, padding: int, mirror: bool = False) -> Array:
    """Pads with black or with the image's mirror image, and cuts out a window of the old size."""
    top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1)
    margins = ((padding, padding), (padding, padding), (0, 0))
    padded = jnp.pad(image, margins, "reflect" if mirror else "constant")
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


def _strong() -> Any:
    """Imports the changes beyond a shift and a flip, which only some recipes ask for."""
    from vit_jax.data import strong_augment

    return strong_augment
