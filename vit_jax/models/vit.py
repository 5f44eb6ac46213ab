"""The Vision Transformer (Dosovitskiy et al. 2021, "An Image is Worth 16x16 Words", section 3.1).

    picture -> patches -> tokens -> + class token -> + positions -> encoder -> head -> logits

The shapes in the comments are Mini-ViT's: 32x32 pictures, 4x4 patches, width 128.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.blocks import EncoderBlock, Tokens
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


class ViT(nn.Module):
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
    skip_unread: bool = True  # In the last block, compute only the tokens that the head reads.

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Float[Array, "batch outputs"]:
        x = self.embed_patches(images, train=train)  # [batch, 64, 128]

        # The class token is the same for every picture and stands for no patch. Attention fills
        # it with whatever the head needs to know.
        names = ["cls_token"] if "cls" in self.pool else []
        names += ["distill_token"] if self.distill_token else []
        learned = [self.param(name, nn.initializers.zeros, (1, 1, self.width)) for name in names]
        x = jnp.concatenate(
            [*(jnp.tile(token, (x.shape[0], 1, 1)) for token in learned), x], axis=1
        )

        # Attention sees a set: shuffle its inputs, and its outputs are shuffled the same way.
        # A learned vector for each place is all that tells the model where a patch came from.
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))

        x = self.encode(x, train=train, read=len(names))  # [batch, 65, 128], or its first tokens
        self.sow("outputs", "tokens", x)

        pooled = [x[:, 0]] if "cls" in self.pool else []
        pooled += [x[:, len(names) :].mean(axis=1)] if "mean" in self.pool else []
        features = jnp.concatenate(pooled, axis=-1)  # [batch, 128]
        self.sow("outputs", "features", features)
        if not self.num_classes:
            return features

        if self.head == "mlp":
            features = nn.tanh(nn.Dense(self.width, name="pre_logits")(features))
        logits = nn.Dense(self.num_classes, name="head")(features)  # [batch, 10]
        if not self.distill_token:
            return logits
        # Each head has a loss of its own. They predict together (Touvron et al. 2021, section 4).
        distill_logits = nn.Dense(self.num_classes, name="distill_head")(x[:, len(names) - 1])
        self.sow("outputs", "heads", (logits, distill_logits))
        return (logits + distill_logits) / 2

    def embed_patches(self, images: Images, *, train: bool) -> Tokens:
        """Cuts the picture into patches, and projects each one to a token with the same matrix.

        A convolution whose stride equals its size does both: its windows are the patches.
        """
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
        batch, rows, columns, width = x.shape
        return x.reshape(batch, rows * columns, width)  # [batch, 8, 8, 128] -> [batch, 64, 128]

    def encode(self, x: Tokens, *, train: bool, read: int) -> Float[Array, "batch kept width"]:
        """The stack of blocks. Pre-norm blocks never normalise their sum, so a norm ends it."""
        # Nothing reads the last block's patch tokens, so leaving them out changes no logit and
        # no gradient. Under dropout they stay, as a smaller array would draw another mask.
        skip = self.skip_unread and self.pool == "cls" and not (train and self.dropout)
        for index in range(self.depth):
            block = EncoderBlock(
                self.num_heads,
                self.mlp_ratio,
                self.activation,
                self.norm_eps,
                dropout=self.dropout,
                drop_path=self.drop_path * index / max(self.depth - 1, 1),
                layer_scale=self.layer_scale,
                name=f"block_{index}",
            )
            x = block(x, train=train, keep=read if skip and index == self.depth - 1 else None)
        return nn.LayerNorm(self.norm_eps, name="norm")(x)

    def __post_init__(self) -> None:
        if self.head not in ("linear", "mlp"):
            raise ValueError(f"head={self.head!r} must be linear or mlp.")
        if self.pool not in ("cls", "mean", "cls+mean"):
            raise ValueError(f"pool={self.pool!r} must be cls, mean or cls+mean.")
        super().__post_init__()
