"""Plain `flax.linen` modules. Read `attention.py`, `blocks.py` and `vit.py`, in that order.

Each name below is imported on first use, so a run loads only the files that its model needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.models.blocks import Mlp
    from vit_jax.models.options import Attention, EncoderBlock, ModernViT, ViT
    from vit_jax.models.resnet import ResNet
    from vit_jax.models.segmenter import Segmenter
    from vit_jax.models.stems import ConvStem
    from vit_jax.models.transformer import Transformer
    from vit_jax.models.vit import PRESETS
    from vit_jax.models.windows import Windows

__all__ = [
    "PRESETS",
    "Attention",
    "ConvStem",
    "EncoderBlock",
    "Mlp",
    "ModernViT",
    "ResNet",
    "Segmenter",
    "Transformer",
    "ViT",
    "Windows",
]

_HOMES = {
    "PRESETS": "vit_jax.models.vit",
    "Attention": "vit_jax.models.options",
    "ConvStem": "vit_jax.models.stems",
    "EncoderBlock": "vit_jax.models.options",
    "Mlp": "vit_jax.models.blocks",
    "ModernViT": "vit_jax.models.options",
    "ResNet": "vit_jax.models.resnet",
    "Segmenter": "vit_jax.models.segmenter",
    "Transformer": "vit_jax.models.transformer",
    "ViT": "vit_jax.models.options",
    "Windows": "vit_jax.models.windows",
    "low_rank_updates": "vit_jax.models.lora",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"vit_jax.models has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
