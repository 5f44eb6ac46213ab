"""The Vision Transformer (Dosovitskiy et al. 2021, "An Image is Worth 16x16 Words", section 3.1).

    picture -> embed (patches, class token, positions) -> encode (blocks) -> readout -> logits

The shapes in the comments are Mini-ViT's: 32x32 pictures, 4x4 patches, width 128.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.blocks import EncoderBlock, Tokens
from vit_jax.models.released import ReleasedViT
from vit_jax.models.stems import ConvStem, WhitenPatches

Images = Float[Array, "batch rows columns channels"]

# Use as `ViT(num_classes=1000, **PRESETS["S"])`. B and L are the paper's, Ti and S are DeiT's.
PRESETS: dict[str, dict[str, Any]] = {
    "mini": {"patch_size": 4, "width": 128, "depth": 4, "num_heads": 4},
    "Ti": {"patch_size": 16, "width": 192, "depth": 12, "num_heads": 3},
    "S": {"patch_size": 16, "width": 384, "depth": 12, "num_heads": 6},
    "B": {"patch_size": 16, "width": 768, "depth": 12, "num_heads": 12},
    "L": {"patch_size": 16, "width": 1024, "depth": 24, "num_heads": 16},
}


class ViT(ReleasedViT):  # An nn.Module that checks `choices`, and accepts older arguments.
    """Maps normalised pictures to class logits. The defaults are ViT-Base's, made for 224 px."""

    num_classes: int = 1000  # With 0 there is no head, and the output is the features.
    patch_size: int = 16
    width: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_ratio: float = 4.0
    head: str = "linear"  # Or "mlp": the paper's pre-training head, with one hidden tanh layer.
    pool: str = "cls"  # What the head reads: "cls", the "mean" of the patches, or "cls+mean".
    dropout: float = 0.0
    drop_path: float = 0.0  # The last block's rate. It grows from 0 in the first.
    activation: str = "gelu"
    norm_eps: float = 1e-6
    layer_scale: bool = False
    distill_token: bool = False  # DeiT's second token and head, which learn from a teacher.
    stem: ConvStem | None = None  # Convolutions before the patches make it a hybrid.
    whiten: bool = False  # Decorrelate each patch's pixels before projecting them.
    block_cls: Callable[..., nn.Module] = EncoderBlock  # Or a block of your own.
    choices: ClassVar = {"head": ("linear", "mlp"), "pool": ("cls", "mean", "cls+mean")}

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Float[Array, "batch outputs"]:
        x = self.embed(images, train=train)  # [batch, 65, 128]
        return self.readout(self.encode(x, train=train), train=train)  # [batch, 10]

    @nn.compact
    def embed(self, images: Images, *, train: bool) -> Tokens:
        """Equation 1: the learned tokens, then a token for each patch, with their positions."""
        x = self.embed_patches(images, train=train)  # [batch, 64, 128]
        learned = [self.param(n, nn.initializers.zeros, (1, 1, self.width)) for n in self.learned]
        learned = [jnp.tile(token, (x.shape[0], 1, 1)) for token in learned]
        return self.add_positions(jnp.concatenate([*learned, x], axis=1), images)

    def add_positions(self, x: Tokens, images: Images) -> Tokens:
        # Attention sees a set: shuffle its inputs, and its outputs are shuffled the same way.
        # A learned vector for each place is all that tells the model where a patch came from.
        return x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))

    @property
    def learned(self) -> list[str]:
        """Tokens that stand for no patch. Attention fills them with what the head needs."""
        return ["cls_token"] * ("cls" in self.pool) + ["distill_token"] * self.distill_token

    @nn.compact
    def embed_patches(self, images: Images, *, train: bool) -> Tokens:
        """Projects each patch with the same matrix: a convolution whose stride is its size."""
        x = self.stem(images, train=train) if self.stem else images
        if x.shape[1] % self.patch_size or x.shape[2] % self.patch_size:
            raise ValueError(
                f"patch_size={self.patch_size} does not divide {x.shape[1]}x{x.shape[2]}. "
                "Pictures must be [batch, rows, columns, channels], in whole patches."
            )
        if self.whiten:
            x = WhitenPatches(self.patch_size, name="whiten")(x)
        patch = (self.patch_size, self.patch_size)
        x = nn.Conv(self.width, patch, strides=patch, padding="VALID", name="patches")(x)
        return x.reshape(x.shape[0], x.shape[1] * x.shape[2], self.width)  # 8x8 places -> 64 tokens

    @nn.compact
    def encode(self, x: Tokens, *, train: bool, **block_fields: Any) -> Tokens:
        """Equations 2 and 3, on any tokens. Pre-norm blocks leave their sum to one last norm."""
        for index in range(self.depth):
            x = self.block_cls(
                self.num_heads,
                self.mlp_ratio,
                self.activation,
                self.norm_eps,
                dropout=self.dropout,
                drop_path=self.drop_path * index / max(self.depth - 1, 1),
                layer_scale=self.layer_scale,
                name=f"block_{index}",
                **block_fields,
            )(x, train=train)
        return nn.LayerNorm(self.norm_eps, name="norm")(x)

    @nn.compact
    def readout(self, x: Tokens, *, train: bool) -> Float[Array, "batch outputs"]:
        """Equation 4: one vector for the picture, and from it a logit for each class."""
        self.sow("outputs", "tokens", x)
        self.sow("outputs", "features", features := self.pooled(x, train=train))  # [batch, 128]
        if not self.num_classes:
            return features
        if self.head == "mlp":
            features = nn.tanh(nn.Dense(self.width, name="pre_logits")(features))
        logits = nn.Dense(self.num_classes, name="head")(features)
        if not self.distill_token:
            return logits
        # Each head has a loss of its own. They predict together (Touvron et al. 2021, section 4).
        token = x[:, self.learned.index("distill_token")]
        other = nn.Dense(self.num_classes, name="distill_head")(token)
        self.sow("outputs", "heads", (logits, other))
        return (logits + other) / 2

    def pooled(self, x: Tokens, *, train: bool) -> Float[Array, "batch features"]:
        parts = {"cls": x[:, 0], "mean": x[:, len(self.learned) :].mean(axis=1)}
        return jnp.concatenate([parts[name] for name in self.pool.split("+")], axis=-1)
