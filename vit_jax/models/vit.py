"""The Vision Transformer (Dosovitskiy et al. 2021, "An Image is Worth 16x16 Words", section 3.1).

    image -> embed (patches, class token, positions) -> encode (blocks) -> readout -> logits

The shapes in the comments are Mini-ViT's: 32x32 images, 4x4 patches, width 128.

A config builds `ViT`, a subclass in `options.py` with later papers' options. They are all off by
default, so Mini-ViT computes exactly what this file says, and an edit here changes every ViT.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.blocks import Block, Tokens

Images = Float[Array, "batch rows columns channels"]


class VisionTransformer(nn.Module):
    """Maps normalised images to class logits. The defaults are ViT-Base's, made for 224 px."""

    num_classes: int = 1000  # With 0 there is no head, and the output is the features.
    patch_size: int = 16
    width: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_ratio: float = 4.0
    head: str = "linear"  # Or "mlp": the paper's pre-training head, with one hidden tanh layer.
    dropout: float = 0.0
    activation: str = "gelu"
    norm_eps: float = 1e-6
    block_cls: Callable[..., nn.Module] = Block

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Float[Array, "batch outputs"]:
        x = self.embed(images, train=train)  # [batch, 65, 128]
        x = self.encode(x, train=train)  # [batch, 65, 128]
        return self.readout(x, train=train)  # [batch, 10]

    @nn.compact
    def embed(self, images: Images, *, train: bool) -> Tokens:
        """Equation 1: the class token, then a token for each patch, each with its position."""
        x = self.embed_patches(images, train=train)  # [batch, 64, 128]
        x = self.add_class_token(x)  # [batch, 65, 128]
        return self.add_positions(x, images)

    @nn.compact
    def embed_patches(self, images: Images, *, train: bool) -> Tokens:
        """Projects each patch with the same matrix: a convolution whose stride is its size."""
        require_whole_patches(images, self.patch_size)
        patch = (self.patch_size, self.patch_size)
        x = nn.Conv(self.width, patch, strides=patch, padding="VALID", name="patches")(images)
        return x.reshape(x.shape[0], x.shape[1] * x.shape[2], self.width)  # 8x8 -> 64 tokens

    def add_class_token(self, x: Tokens) -> Float[Array, "batch more_tokens width"]:
        """The class token stands for no patch. Attention fills it with what the head needs."""
        token = self.param("cls_token", nn.initializers.zeros, (1, 1, self.width))
        return jnp.concatenate([jnp.tile(token, (x.shape[0], 1, 1)), x], axis=1)

    def add_positions(self, x: Tokens, images: Images) -> Tokens:
        """Adds the positional encoding, which alone tells the model where a patch came from.

        Attention sees a set: shuffle its inputs, and its outputs are shuffled the same way.
        Other encodings need the `images`, for the shape of the grid. This one is a learned table.
        """
        return x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))

    @nn.compact
    def encode(self, x: Float[Array, "batch given width"], *, train: bool, **fields: Any) -> Tokens:
        """Equations 2 and 3, once for each block. `fields` are further fields of every block."""
        for index in range(self.depth):
            x = self.make_block(index, **fields)(x, train=train)
        return self.make_norm("norm")(x)  # Pre-norm blocks leave their sum to one last norm.

    @nn.compact
    def readout(self, x: Tokens, *, train: bool) -> Float[Array, "batch outputs"]:
        """Equation 4: one vector for the image, and from that vector a logit for each class."""
        features = self.pooled(x, train=train)  # [batch, 128]
        self.sow("outputs", "tokens", x)  # Both are kept only if the caller asks for them.
        self.sow("outputs", "features", features)
        if not self.num_classes:
            return features
        if self.head == "mlp":
            features = nn.tanh(nn.Dense(self.width, name="pre_logits")(features))
        return nn.Dense(self.num_classes, name="head")(features)

    def pooled(self, x: Tokens, *, train: bool) -> Float[Array, "batch features"]:
        """Returns the vector that stands for the whole image: the class token."""
        return x[:, 0]

    # Subclasses replace these two. `nowrap` tells Flax that they make layers and compute nothing.

    @nn.nowrap
    def make_block(self, index: int, **fields: Any) -> nn.Module:
        return self.block_cls(
            self.num_heads,
            self.mlp_ratio,
            self.activation,
            self.norm_eps,
            dropout=self.dropout,
            name=f"block_{index}",
            **fields,
        )

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        return nn.LayerNorm(self.norm_eps, name=name)


def require_whole_patches(images: Array, patch_size: int) -> None:
    rows, columns = images.shape[1:3]
    if rows % patch_size or columns % patch_size:
        raise ValueError(
            f"patch_size={patch_size} does not divide {rows}x{columns}. "
            "Images must be [batch, rows, columns, channels], in whole patches."
        )


# Use as `ViT(num_classes=1000, **PRESETS["S"])`. B and L are the paper's, Ti and S are DeiT's.
PRESETS: dict[str, dict[str, Any]] = {
    "mini": {"patch_size": 4, "width": 128, "depth": 4, "num_heads": 4},
    "Ti": {"patch_size": 16, "width": 192, "depth": 12, "num_heads": 3},
    "S": {"patch_size": 16, "width": 384, "depth": 12, "num_heads": 6},
    "B": {"patch_size": 16, "width": 768, "depth": 12, "num_heads": 12},
    "L": {"patch_size": 16, "width": 1024, "depth": 24, "num_heads": 16},
}


# `ViT`, the subclass in `options.py`, can be imported from this file too.
from vit_jax.models import __getattr__  # noqa: E402, F401
