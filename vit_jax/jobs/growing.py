"""A resolution that grows during the run (Howard 2018; Tan and Le 2021, arXiv:2104.00298).

The first epochs learn coarse shapes, which a smaller picture shows for much less compute.
"""

from typing import Any

import flax.linen as nn
import jax

from vit_jax.messages import InputError
from vit_jax.models import ViT
from vit_jax.models.specs import token_stride

Size = tuple[int, int]


def training_sizes(heights: tuple[int, ...], full: Size, module: nn.Module) -> list[Size]:
    """One for each equal part of the run."""
    key, stride = f"train.image_sizes={','.join(map(str, heights))}", 1
    if heights and isinstance(module, ViT):
        stride = token_stride(module)
        if getattr(module, "positions", "learned") == "learned":
            raise InputError(
                f"{key} needs positions that fit any size, and a learned table does not. Use "
                "model.positions=sincos, relative or rope."
            )
    if any(height % stride or height > full[0] for height in heights):
        raise InputError(f"{key} must be multiples of {stride}, up to data.image_size's {full[0]}.")
    sizes = [(h, max(1, round(h * full[1] / full[0] / stride)) * stride) for h in heights]
    return sizes or [full]


def first_steps(parts: int, steps: int) -> list[int]:
    return [-(-part * steps // parts) for part in range(parts)]


def resized(pixels: Any, size: Size) -> Any:
    return jax.image.resize(pixels, (len(pixels), *size, pixels.shape[-1]), "bilinear")
