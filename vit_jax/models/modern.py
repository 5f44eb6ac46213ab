"""The ViT with the parts that came after its paper. Each has its own file, and they meet here.

With every field at its default, this computes what `ViT` does.
"""

import functools
import math
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.attention import Attention, Keys, Mask, Queries
from vit_jax.models.attention_pool import AttentionPool
from vit_jax.models.blocks import Tokens
from vit_jax.models.overlap import with_margins
from vit_jax.models.patch_dropout import kept_tokens
from vit_jax.models.places import Places, grid_places
from vit_jax.models.positions import grid_sinusoids
from vit_jax.models.qk_norm import QKNorm
from vit_jax.models.registers import Registers
from vit_jax.models.relative import Bias, RelativeBias, biased_weights
from vit_jax.models.rope import rotated
from vit_jax.models.stems import WhitenPatches
from vit_jax.models.vit import Images, ViT


class ModernAttention(Attention):
    positions: str = "none"
    qk_norm: bool = False
    places: Any = None

    def setup(self) -> None:
        super().setup()
        self.norm, self.relative = QKNorm(), RelativeBias(self.num_heads)  # Unused, they are empty.

    def attend(
        self, query: Queries, key: Keys, value: Keys, mask: Mask | None, *, train: bool
    ) -> Queries:
        if self.qk_norm:
            query, key = self.norm(query, key)
        if self.positions == "rope":
            query, key = rotated(query, self.places), rotated(key, self.places)
        if "relative" not in self.positions:
            return super().attend(query, key, value, mask, train=train)
        bias = self.relative(self.places)
        bias = bias if mask is None else jnp.where(mask, bias, -1e30)
        return self.attend_with_bias(query, key, value, bias, train=train)

    def attend_with_bias(
        self, query: Queries, key: Keys, value: Keys, bias: Bias, *, train: bool
    ) -> Queries:
        weights = biased_weights(query, key, bias)
        self.sow("intermediates", "attention", weights)
        weights = self.drop(weights.astype(value.dtype), deterministic=not train)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


class ModernViT(ViT):
    positions: str = "learned"  # Or fixed "sincos"; "relative" or "rope", in attention; or "none".
    registers: int = 0
    qk_norm: bool = False
    patch_dropout: float = 0.0
    patch_overlap: int = 0
    choices: ClassVar = ViT.choices | {
        "pool": (*ViT.choices["pool"], "attention"),
        "positions": ("learned", "sincos", "relative", "rope", "none", "sincos+relative"),
    }

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Float[Array, "batch outputs"]:
        x, (rows, columns) = self.embed(images, train=train), self.grid(images)
        places = self.places(rows, columns)
        if train and self.patch_dropout:
            counts = len(x), len(self.learned), rows * columns, self.registers
            kept = kept_tokens(self.make_rng("dropout"), *counts, self.patch_dropout)
            x, places = jnp.take_along_axis(x, kept[..., None], axis=1), places[0, kept]
        return self.readout(self.encode(x, train=train, places=places), train=train)

    def places(self, rows: int, columns: int) -> Places:
        return grid_places(rows, columns, len(self.learned), self.registers)

    def grid(self, images: Images) -> tuple[int, int]:
        stride = self.patch_size * (self.stem.stride if self.stem else 1)
        return images.shape[1] // stride, images.shape[2] // stride

    @nn.compact
    def embed(self, images: Images, *, train: bool) -> Tokens:
        x = super().embed(images, train=train)
        return Registers(self.registers, name="register_tokens")(x) if self.registers else x

    @nn.compact
    def embed_patches(self, images: Images, *, train: bool) -> Tokens:
        if not self.patch_overlap:
            return super().embed_patches(images, train=train)
        x = self.stem(images, train=train) if self.stem else images
        x = with_margins(x, self.patch_size, self.patch_overlap)
        patch = (self.patch_size + 2 * self.patch_overlap,) * 2
        x = WhitenPatches(patch[0], name="whiten")(x) if self.whiten else x
        x = nn.Conv(self.width, patch, strides=patch, padding="VALID", name="patches")(x)
        return x.reshape(x.shape[0], x.shape[1] * x.shape[2], self.width)

    def add_positions(self, x: Tokens, images: Images) -> Tokens:
        if "sincos" in self.positions:
            table = grid_sinusoids(*self.grid(images), self.width)
            return x + jnp.pad(table, ((len(self.learned), 0), (0, 0)))[None].astype(x.dtype)
        return super().add_positions(x, images) if self.positions == "learned" else x

    @nn.compact
    def encode(
        self, x: Tokens, *, train: bool, places: Places | None = None, **block_fields: Any
    ) -> Tokens:
        """Without `places`, the tokens must be all those of a square picture."""
        in_attention = self.positions.endswith(("relative", "rope"))
        if places is None and in_attention:
            side = math.isqrt(patches := x.shape[1] - len(self.learned) - self.registers)
            if side**2 != patches:
                raise ValueError(f"With positions={self.positions}, give these tokens' places.")
            places = self.places(side, side)
        if self.qk_norm or in_attention:
            options: Any = {"positions": self.positions, "qk_norm": self.qk_norm, "places": places}
            block_fields["attention_cls"] = functools.partial(ModernAttention, **options)
        return super().encode(x, train=train, **block_fields)

    def pooled(self, x: Tokens, *, train: bool) -> Float[Array, "batch features"]:
        x = x[:, : x.shape[1] - self.registers]
        if self.pool != "attention":
            return super().pooled(x, train=train)
        fields = self.num_heads, self.mlp_ratio, self.activation, self.norm_eps
        return AttentionPool(*fields, name="attention_pool")(x[:, len(self.learned) :], train=train)
