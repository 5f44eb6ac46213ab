"""The Vision Transformer (Dosovitskiy et al. 2021, "An Image is Worth 16x16 Words", section 3.1).

    image -> embed (patches, class token, positions) -> encode (blocks) -> readout -> logits

The shapes in the comments are Mini-ViT's: 32x32 images, 4x4 patches, width 128.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models import lora
from vit_jax.models.attention_pool import AttentionPool
from vit_jax.models.blocks import EncoderBlock, Tokens
from vit_jax.models.overlap import with_margins
from vit_jax.models.patch_dropout import kept_tokens
from vit_jax.models.patch_pool import largest_of_parts
from vit_jax.models.places import Coords, grid_places
from vit_jax.models.positions import grid_sinusoids
from vit_jax.models.registers import Registers
from vit_jax.models.stems import ConvStem, WhitenPatches
from vit_jax.models.windows import Windows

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
    """Maps normalised images to class logits. The defaults are ViT-Base's, made for 224 px."""

    num_classes: int = 1000  # With 0 there is no head, and the output is the features.
    patch_size: int = 16
    width: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_ratio: float = 4.0
    head: str = "linear"  # Or "mlp": the paper's pre-training head, with one hidden tanh layer.
    pool: str = "cls"  # What the head reads: "cls", the patches' "mean", "cls+mean" or "attention".
    dropout: float = 0.0
    drop_path: float = 0.0  # The last block's rate. It grows from 0 in the first.
    activation: str = "gelu"
    norm_eps: float = 1e-6
    layer_scale: bool = False
    distill_token: bool = False  # DeiT's second token and head, which learn from a teacher.
    stem: ConvStem | None = None  # Convolutions before the patches make it a hybrid.
    whiten: bool = False  # Decorrelate each patch's pixels before projecting them.
    block_cls: Callable[..., nn.Module] = EncoderBlock  # Or a block of your own.
    # Options from later papers. Each is off by default, and has a short file of its own.
    positions: str = "learned"  # Or fixed "sincos"; "relative" or "rope", in attention; or "none".
    registers: int = 0
    qk_norm: bool = False
    patch_dropout: float = 0.0
    patch_overlap: int = 0
    sincos_base: float = 0.0  # With 0, it follows from the grid.
    window: int = 0  # Above 0, attention stays within windows with so many patches on a side,
    global_every: int = 3  # except in every so many blocks, counted back from the last.
    lora_rank: int = 0
    patch_pool: int = 1

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Float[Array, "batch outputs"]:
        x = self.embed(images, train=train)  # [batch, 65, 128]
        if self.patch_dropout or self.positions_in_attention or self.window:  # See below.
            x = self._encode_with_coords(x, images, train=train)
        else:
            x = self.encode(x, train=train)  # [batch, 65, 128]
        return self.readout(x, train=train)  # [batch, 10]

    @nn.compact
    def embed(self, images: Images, *, train: bool) -> Tokens:
        """Equation 1: the learned tokens, then a token for each patch, with their positions."""
        x = self.embed_patches(images, train=train)  # [batch, 64, 128]
        learned = [self.param(n, nn.initializers.zeros, (1, 1, self.width)) for n in self.learned]
        learned = [jnp.tile(token, (x.shape[0], 1, 1)) for token in learned]
        x = self.add_positions(jnp.concatenate([*learned, x], axis=1), images)
        return Registers(self.registers, name="register_tokens")(x) if self.registers else x

    @nn.compact
    def embed_patches(self, images: Images, *, train: bool) -> Tokens:
        """Projects each patch with the same matrix: a convolution whose stride is its size."""
        x = self.stem(images, train=train) if self.stem else images
        if x.shape[1] % self.patch_size or x.shape[2] % self.patch_size:
            raise ValueError(
                f"patch_size={self.patch_size} does not divide {x.shape[1]}x{x.shape[2]}. "
                "Images must be [batch, rows, columns, channels], in whole patches."
            )
        side = self.patch_size // self.patch_pool
        if self.patch_overlap:
            x = with_margins(x, side, self.patch_overlap)
        patch = (side + 2 * self.patch_overlap,) * 2
        if self.whiten:
            x = WhitenPatches(patch[0], name="whiten")(x)
        x = nn.Conv(self.width, patch, strides=patch, padding="VALID", name="patches")(x)
        if self.patch_pool > 1:
            x = largest_of_parts(x, self.patch_pool)
        return x.reshape(x.shape[0], x.shape[1] * x.shape[2], self.width)  # 8x8 -> 64 tokens

    def add_positions(self, x: Tokens, images: Images) -> Tokens:
        """The positional encoding, which is all that tells the model where a patch came from.

        Attention sees a set: shuffle its inputs, and its outputs are shuffled the same way.
        """
        if self.positions == "learned":
            return x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        if "sincos" in self.positions:
            table = grid_sinusoids(
                *self.patch_grid(images.shape[1:3]), self.width, self.sincos_base
            )
            return x + jnp.pad(table, ((len(self.learned), 0), (0, 0)))[None].astype(x.dtype)
        return x

    @nn.compact
    @lora.adaptable
    def encode(
        self,
        x: Float[Array, "batch given width"],
        *,
        train: bool,
        coords: Coords | None = None,
        grid: tuple[int, int] | None = None,
        **block_fields: Any,
    ) -> Tokens:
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
                **self._with_attention_options(block_fields, index, coords, grid),
            )(x, train=train)
        return nn.LayerNorm(self.norm_eps, name="norm")(x)

    @nn.compact
    def readout(self, x: Tokens, *, train: bool) -> Float[Array, "batch outputs"]:
        """Equation 4: one vector for the image, and from it a logit for each class."""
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
        patches = x[:, len(self.learned) : x.shape[1] - self.registers]
        if self.pool == "attention":
            fields = self.num_heads, self.mlp_ratio, self.activation, self.norm_eps
            return AttentionPool(*fields, name="attention_pool")(patches, train=train)
        parts = {"cls": x[:, 0], "mean": patches.mean(axis=1)}
        return jnp.concatenate([parts[name] for name in self.pool.split("+")], axis=-1)

    @property
    def learned(self) -> list[str]:
        """Tokens that stand for no patch. Attention fills them with what the head needs."""
        used = {"cls_token": "cls" in self.pool, "distill_token": self.distill_token}
        return [name for name in used if used[name]]

    # That is the whole model of the paper. The rest serves the later options, and the tools.

    def patch_grid(self, image_size: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of patch tokens that an image of this size gives."""
        return image_size[0] // self.patch_stride, image_size[1] // self.patch_stride

    @property
    def patch_stride(self) -> int:
        """How many pixels apart the patch tokens are."""
        return self.patch_size * (self.stem.stride if self.stem else 1)

    def token_coords(self, rows: int, columns: int) -> Coords:
        """The row and column of each token that `embed` gives for this grid of patches."""
        return grid_places(rows, columns, len(self.learned), self.registers)

    def _encode_with_coords(self, x: Tokens, images: Images, *, train: bool) -> Array:
        """Encodes the tokens that patch dropout keeps, and tells attention where they are."""
        rows, columns = self.patch_grid(images.shape[1:3])
        coords = self.token_coords(rows, columns)
        if train and self.patch_dropout:
            counts = len(x), len(self.learned), rows * columns, self.registers
            kept = kept_tokens(self.make_rng("dropout"), *counts, self.patch_dropout)
            x, coords = jnp.take_along_axis(x, kept[..., None], axis=1), coords[0, kept]
        where: dict[str, Any] = {"coords": coords} if self.positions_in_attention else {}
        where |= {"grid": (rows, columns)} if self.window else {}
        return self.encode(x, train=train, **where)

    @property
    def positions_in_attention(self) -> bool:
        return self.positions.endswith(("relative", "rope"))

    def _with_attention_options(
        self,
        fields: dict[str, Any],
        index: int,
        coords: Coords | None,
        grid: tuple[int, int] | None,
    ) -> dict[str, Any]:
        """A block's fields, with those that its attention gets beyond the usual ones."""
        options: dict[str, Any] = {"use_qk_norm": True} if self.qk_norm else {}
        if self.window and (self.depth - 1 - index) % self.global_every:
            if grid is None or self.patch_dropout:
                raise ValueError(
                    "With windows, encode needs every patch, and grid=(rows, columns)."
                )
            options["windows"] = Windows(self.window, grid, len(self.learned))
        if self.positions_in_attention:
            if coords is None:  # Their number would not say which patches the tokens are.
                raise ValueError(
                    f"With positions={self.positions!r}, encode needs to know where its tokens "
                    "are. Give it coords=vit.token_coords(rows, columns)[:, kept_tokens]."
                )
            options["rope_coords" if self.positions == "rope" else "relative_coords"] = coords
        if not options:
            return fields
        own = self.block_cls(self.num_heads, parent=None, **fields).attention_cls
        return fields | {"attention_cls": functools.partial(own, **options)}

    def __post_init__(self) -> None:
        for name, allowed in self.choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name}={getattr(self, name)!r} must be {' or '.join(allowed)}.")
        if self.patch_size % self.patch_pool:
            raise ValueError(f"patch_pool={self.patch_pool} must divide the patch_size.")
        super().__post_init__()

    choices: ClassVar = {
        "head": ("linear", "mlp"),
        "pool": ("cls", "mean", "cls+mean", "attention"),
        "positions": ("learned", "sincos", "relative", "rope", "none", "sincos+relative"),
    }
