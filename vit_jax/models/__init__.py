"""Plain `flax.linen` modules. Read `attention.py`, `blocks.py` and `vit.py`, in that order."""

from vit_jax.models.attention import Attention
from vit_jax.models.blocks import EncoderBlock, Mlp
from vit_jax.models.resnet import ResNet
from vit_jax.models.segmenter import Segmenter
from vit_jax.models.stems import ConvStem
from vit_jax.models.transformer import Transformer
from vit_jax.models.vit import PRESETS, ViT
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

ModernViT = ViT  # The ViT has the later papers' options itself.
