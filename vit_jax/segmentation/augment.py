"""Augmentation of an image together with its mask: whatever moves the one moves the other."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from vit_jax.data.augment import Augmentation
from vit_jax.data.randaugment import KINDS
from vit_jax.messages import InputError
from vit_jax.segmentation.masks import IGNORED


@dataclasses.dataclass(frozen=True)
class MaskAugmentation(Augmentation):
    def __post_init__(self) -> None:
        if self.function and "mask" not in inspect.signature(self.function).parameters:
            raise InputError(
                "For masks, augment.function must take (key, image, mask), and return the image "
                "and the mask."
            )

    def change_target(self, key: PRNGKeyArray, target: Array, visit: Array) -> Array:
        """Moves a mask as its image is moved. What comes in from outside has no label."""
        mask = self.moved(key, target[..., None] - IGNORED, visit, _enlarged_mask) + IGNORED
        if self.randaugment_ops:
            ops_key = jax.random.split(key, 5)[2]
            draws = (self.randaugment_ops, self.randaugment_magnitude)
            mask = KINDS[self.randaugment_kind](ops_key, mask, *draws, is_rgb=False)
        return mask[..., 0]

    def call_function(self, key: PRNGKeyArray, image: Array, target: Array) -> tuple[Array, Array]:
        assert self.function
        return self.function(key, image, mask=target)


def _enlarged_mask(mask: Array, box: Float[Array, "4"]) -> Array:
    """Takes the nearest pixel. A blend of the classes 2 and 4 would not be the class 3."""
    top, left, height, width = box
    rows, columns = mask.shape[:2]
    down = (top + (jnp.arange(rows) + 0.5) / rows * height).astype(int)
    across = (left + (jnp.arange(columns) + 0.5) / columns * width).astype(int)
    return mask[down][:, across]
