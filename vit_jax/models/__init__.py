"""Plain `flax.linen` modules. Read `attention.py`, `blocks.py` and `vit.py`, in that order."""

from vit_jax.models.attention import Attention
from vit_jax.models.blocks import EncoderBlock, Mlp
from vit_jax.models.resnet import ResNet
from vit_jax.models.stems import ConvStem
from vit_jax.models.transformer import Transformer
from vit_jax.models.vit import PRESETS, ViT

__all__ = [
    "PRESETS",
    "Attention",
    "ConvStem",
    "EncoderBlock",
    "Mlp",
    "ModernViT",
    "ResNet",
    "Transformer",
    "ViT",
]

ModernViT = ViT  # The ViT has the later papers' options itself.
