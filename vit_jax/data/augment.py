"""A released name. Augmentation is in `images/augment.py`."""

from vit_jax.data.images.augment import random_crop

__all__ = ["random_crop"]
