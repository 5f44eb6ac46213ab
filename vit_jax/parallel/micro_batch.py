"""How many examples a CPU core should take at once.

Too few make thin matrices, which multiply slowly. Too many push the activations out of the core's
cache, and every element-wise step then waits for memory. About 512 tokens is the best of both.
"""

import math

import flax.linen as nn

from vit_jax.models import ViT
from vit_jax.models.specs import patch_grid

TOKENS = 512
STEM_PIXELS = 16 * 32 * 32


def cpu_micro_batch(module: nn.Module, image_size: tuple[int, int]) -> int:
    if isinstance(module, ViT) and not module.stem:
        return max(1, TOKENS // math.prod(patch_grid(module, image_size)))
    return max(1, STEM_PIXELS // math.prod(image_size))
