"""Plain `flax.linen` modules. Read `attention.py`, `blocks.py` and `vit.py`, in that order.

Each name below is imported on first use, so a run loads only the files that its model needs.
"""

from typing import TYPE_CHECKING, Any

from vit_jax import registry

if TYPE_CHECKING:
    from vit_jax.models.blocks import Mlp
    from vit_jax.models.options import Attention, EncoderBlock, ModernViT, ViT
    from vit_jax.models.resnet import ResNet
    from vit_jax.models.stems import ConvStem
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
    "ViT",
    "Windows",
]
__all__ += registry.MODULES

_HOMES = {
    "PRESETS": "models.vit",
    "Attention": "models.options",
    "ConvStem": "models.stems",
    "EncoderBlock": "models.options",
    "Mlp": "models.blocks",
    "ModernViT": "models.options",
    "ResNet": "models.resnet",
    "ViT": "models.options",
    "Windows": "models.windows",
    "low_rank_updates": "models.lora",
} | registry.MODULES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"vit_jax.models has no attribute {name!r}")
    return registry.find(f"{_HOMES[name]}:{name}")
