"""`ViT`, `EncoderBlock` and `Attention`: the paper's three classes, with later papers' options.

Every option is off by default, and each method then only calls its parent's. This file says where
an option joins the model. The option itself has a short file, which is imported when it is used.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax import models
from vit_jax.models.attention import Bias, Keys, Mask, MultiHeadAttention, Queries
from vit_jax.models.blocks import Block, Tokens
from vit_jax.models.positions import Coords, grid_sinusoids
from vit_jax.models.vit import Images, VisionTransformer, require_whole_patches

if TYPE_CHECKING:
    from vit_jax.models.stems import ConvStem
    from vit_jax.models.windows import Windows

Layer = Callable[..., nn.Module]  # A module's class, or a `functools.partial` of one.


def _body_of(method: Callable[..., Array]) -> Callable[..., Array]:
    """Returns a parent's method as written. With `super()`, interceptors would see two calls."""
    return inspect.unwrap(method)


def _field_order(names: str) -> Any:
    """Returns a base class that fixes the order in which a module takes positional arguments."""
    cls = dataclasses.make_dataclass("FieldOrder", names.split(), init=False, repr=False, eq=False)
    cls.__module__ = __name__
    return cls


_BLOCK_ORDER = _field_order(
    "num_heads mlp_ratio activation norm_eps pre_norm dropout residual_dropout drop_path "
    "layer_scale attention_cls mlp_cls"
)
_VIT_ORDER = _field_order(
    "num_classes patch_size width depth num_heads mlp_ratio head pool dropout drop_path "
    "activation norm_eps layer_scale distill_token stem whiten block_cls"
)


class Attention(MultiHeadAttention):
    """Multi-head attention, with the options that act inside it."""

    use_qk_norm: bool = False
    rope_coords: Coords | None = None  # The tokens' rows and columns, for rotary positions.
    relative_coords: Coords | None = None  # The same, for a relative position bias.
    windows: "Windows | None" = None
    qk_norm_cls: Layer = nn.LayerNorm

    def setup(self) -> None:
        super().setup()
        if self.use_qk_norm:
            from vit_jax.models.qk_norm import QKNorm

            self.norm = QKNorm(self.qk_norm_cls)
        if self.relative_coords is not None:
            from vit_jax.models.relative import RelativeBias

            self.relative = RelativeBias(self.num_heads)
        if self.wraps_attend:
            # These options go around `attend`, so that they also apply if a subclass replaces it.
            self.attend = functools.partial(self.attend_with_options, self.attend)  # type: ignore[method-assign]

    @property
    def wraps_attend(self) -> bool:
        return self.use_qk_norm or self.rope_coords is not None or self.windows is not None

    def attend_with_options(
        self, attend: Any, query: Queries, key: Keys, value: Keys, mask: Mask | None, *, train: bool
    ) -> Queries:
        if self.use_qk_norm:
            query, key = self.norm(query, key)
        if self.rope_coords is not None:
            from vit_jax.models.rope import rotated

            query = rotated(query, self.rope_coords)
            key = rotated(key, self.rope_coords)
        attend = functools.partial(attend, train=train)
        if self.windows is not None:
            return self.attend_in_windows(attend, query, key, value, mask)
        return attend(query, key, value, mask)

    def attend_in_windows(
        self, attend: Any, query: Queries, key: Keys, value: Keys, mask: Mask | None
    ) -> Queries:
        assert self.windows
        is_drawn = self.is_mutable_collection("intermediates")
        if mask is None and self.relative_coords is None and not is_drawn:
            return self.windows.attend(attend, query, key, value)
        # A mask, a bias and a drawing of the weights each need the scores of every pair of tokens.
        near = self.windows.mask(key.shape[1])
        return attend(query, key, value, near if mask is None else near & mask)

    def score_bias(self) -> Bias | None:
        if self.relative_coords is None:
            return super().score_bias()
        return self.relative(self.relative_coords)

    def keys_and_values(self, context: Float[Array, "batch keys features"]) -> tuple[Keys, Keys]:
        """The first half of `__call__`. A decoder computes it once for each token, and keeps it."""
        return self.split_heads(self.key(context)), self.split_heads(self.value(context))


class EncoderBlock(Block, _BLOCK_ORDER):  # type: ignore[misc, valid-type]
    """The ViT's block, with options for its norms and its two residual branches."""

    pre_norm: bool = True  # False is "Add & Norm", LayerNorm(x + f(x)) (Vaswani et al. 2017).
    residual_dropout: float = 0.0  # On each branch's output, as in the original Transformer.
    drop_path: float = 0.0  # Stochastic depth (Huang et al. 2016).
    layer_scale: bool = False  # A learned gain on each branch (Touvron et al. 2021), as in DINOv2.
    attention_cls: Layer = Attention
    norm_cls: Layer = nn.LayerNorm  # LayerNorm gets `norm_eps`. Any other class gets only a name.

    @nn.compact
    def __call__(self, x: Tokens, mask: Mask | None = None, *, train: bool) -> Tokens:
        if self.pre_norm:
            return _body_of(Block.__call__)(self, x, mask, train=train)
        attn_norm, attn, mlp_norm, mlp = self.make_layers(width=x.shape[-1])
        x = attn_norm(x + attn(x, x, mask, train=train))
        return mlp_norm(x + mlp(x, train=train))

    @nn.nowrap
    def make_layers(self, width: int) -> tuple[Callable[..., Array], ...]:
        def branch(layer: Callable[..., Array], name: str, *inputs: Any, train: bool) -> Array:
            y = layer(*inputs, train=train)
            if self.layer_scale:
                y = y * self.param(f"{name}_scale", nn.initializers.ones, (width,))[None, None]
            # Stochastic depth is dropout with one draw for an example's whole branch.
            y = nn.Dropout(self.drop_path, broadcast_dims=(1, 2))(y, deterministic=not train)
            return nn.Dropout(self.residual_dropout)(y, deterministic=not train)

        attn_norm, attn, mlp_norm, mlp = super().make_layers(width)
        attn = functools.partial(branch, attn, "attn")
        mlp = functools.partial(branch, mlp, "mlp")
        return attn_norm, attn, mlp_norm, mlp

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        if self.norm_cls is nn.LayerNorm:
            return super().make_norm(name)
        return self.norm_cls(name=name)


class ViT(VisionTransformer, _VIT_ORDER):  # type: ignore[misc, valid-type]
    """Maps normalised images to class logits. The paper's own fields are in `vit.py`."""

    pool: str = "cls"  # What the head reads: "cls", the patches' "mean", "cls+mean" or "attention".
    drop_path: float = 0.0  # The last block's rate. The rate grows from 0 in the first block.
    layer_scale: bool = False
    distill_token: bool = False  # DeiT's second token and head.
    stem: "ConvStem | None" = None  # Convolutions before the patches make a hybrid.
    whiten: bool = False  # Decorrelate each patch's pixels before projecting them.
    block_cls: Layer = EncoderBlock
    positions: str = "learned"  # Or fixed "sincos"; "relative" or "rope", in attention; or "none".
    registers: int = 0
    qk_norm: bool = False
    patch_dropout: float = 0.0
    patch_overlap: int = 0
    sincos_base: float = 0.0  # With 0, the base is the grid's longer side.
    window: int = 0  # Above 0, attention stays within windows with so many patches on a side,
    global_every: int = 3  # except in every so many blocks, counted back from the last.
    lora_rank: int = 0
    patch_pool: int = 1
    norm_cls: Layer = nn.LayerNorm  # Another class replaces every norm outside the stem.
    head_blocks: tuple[int, ...] = ()  # If any are given, the head reads these blocks' outputs,
    head_grid: int = 0  # each pooled to a grid with so many cells on a side (`taps.py`).

    choices: ClassVar = {
        "head": ("linear", "mlp"),
        "pool": ("cls", "mean", "cls+mean", "attention"),
        "positions": ("learned", "sincos", "relative", "rope", "none", "sincos+relative"),
    }

    def __post_init__(self) -> None:
        for name, allowed in self.choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name}={getattr(self, name)!r} must be {' or '.join(allowed)}.")
        if self.patch_size % self.patch_pool:
            raise ValueError(f"patch_pool={self.patch_pool} must divide the patch_size.")
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Float[Array, "batch outputs"]:
        if not (
            self.patch_dropout or self.positions_in_attention or self.window or self.head_blocks
        ):
            return _body_of(VisionTransformer.__call__)(self, images, train=train)
        from vit_jax.models.places import forward_with_coords

        return forward_with_coords(self, images, train=train)

    @nn.compact
    def embed(self, images: Images, *, train: bool) -> Tokens:
        x = super().embed(images, train=train)
        if self.registers:
            from vit_jax.models.registers import Registers

            x = Registers(self.registers, name="register_tokens")(x)
        return x

    @nn.compact
    def embed_patches(self, images: Images, *, train: bool) -> Tokens:
        x = self.stem(images, train=train) if self.stem else images
        require_whole_patches(x, self.patch_size)
        if self.patch_overlap or self.patch_pool > 1:
            from vit_jax.models.patch_pool import embed_in_parts

            return embed_in_parts(self, x)
        if self.whiten:
            from vit_jax.models.stems import WhitenPatches

            x = WhitenPatches(self.patch_size, name="whiten")(x)
        return super().embed_patches(x, train=train)

    def add_class_token(self, x: Tokens) -> Float[Array, "batch more_tokens width"]:
        if self.learned == ["cls_token"]:
            return super().add_class_token(x)
        shape = (1, 1, self.width)
        tokens = [self.param(name, nn.initializers.zeros, shape) for name in self.learned]
        return jnp.concatenate([*(jnp.tile(token, (x.shape[0], 1, 1)) for token in tokens), x], 1)

    def add_positions(self, x: Tokens, images: Images) -> Tokens:
        if self.positions == "learned":
            return super().add_positions(x, images)
        if self.positions in ("sincos", "sincos+relative"):
            rows, columns = self.patch_grid(images.shape[1:3])
            table = grid_sinusoids(rows, columns, self.width, self.sincos_base)
            return x + jnp.pad(table, ((len(self.learned), 0), (0, 0)))[None].astype(x.dtype)
        return x

    @nn.compact
    def encode(self, x: Float[Array, "batch given width"], *, train: bool, **fields: Any) -> Tokens:
        """Encodes any tokens. Some options need their `coords=`, and windows their `grid=`."""
        with models.low_rank_updates(self.lora_rank) if self.lora_rank else nullcontext():
            return _body_of(VisionTransformer.encode)(self, x, train=train, **fields)

    @nn.compact
    def readout(self, x: Tokens, *, train: bool) -> Float[Array, "batch outputs"]:
        logits = super().readout(x, train=train)
        if not (self.distill_token and self.num_classes):
            return logits
        # Each head has a loss of its own. They predict together (Touvron et al. 2021, section 4).
        token = x[:, self.learned.index("distill_token")]
        other = nn.Dense(self.num_classes, name="distill_head")(token)
        self.sow("outputs", "heads", (logits, other))
        return (logits + other) / 2

    @nn.compact
    def pooled(self, x: Tokens, *, train: bool) -> Float[Array, "batch features"]:
        if self.pool == "cls":
            return super().pooled(x, train=train)
        patches = x[:, len(self.learned) : x.shape[1] - self.registers]
        if self.pool == "mean":
            return patches.mean(axis=1)
        if self.pool == "cls+mean":
            return jnp.concatenate([super().pooled(x, train=train), patches.mean(axis=1)], axis=-1)
        from vit_jax.models.attention_pool import AttentionPool

        fields = (self.num_heads, self.mlp_ratio, self.activation, self.make_norm)
        return AttentionPool(*fields, name="attention_pool")(patches, train=train)

    @nn.nowrap
    def make_block(
        self,
        index: int,
        coords: Coords | None = None,
        grid: tuple[int, int] | None = None,
        **fields: Any,
    ) -> nn.Module:
        if self.norm_cls is not nn.LayerNorm:
            fields["norm_cls"] = self.norm_cls
        options = {"use_qk_norm": True, "qk_norm_cls": self.norm_cls} if self.qk_norm else {}
        if self.window or self.positions_in_attention:
            from vit_jax.models.places import attention_fields

            options |= attention_fields(self, index, coords, grid)
        if options:
            block: Any = self.block_cls(self.num_heads, parent=None, **fields)
            fields["attention_cls"] = functools.partial(block.attention_cls, **options)
        rate = self.drop_path * index / max(self.depth - 1, 1)
        return super().make_block(index, drop_path=rate, layer_scale=self.layer_scale, **fields)

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        if self.norm_cls is nn.LayerNorm:
            return super().make_norm(name)
        return self.norm_cls(name=name)

    # Where the tokens are. The options above ask this, and so do the tools.

    @property
    def learned(self) -> list[str]:
        """The names of the learned tokens that come before the patches."""
        names = ["cls_token"] if self.pool in ("cls", "cls+mean") else []
        return [*names, "distill_token"] if self.distill_token else names

    @property
    def patch_stride(self) -> int:
        """How many pixels apart the patch tokens are."""
        return self.patch_size * (self.stem.stride if self.stem else 1)

    @property
    def positions_in_attention(self) -> bool:
        return self.positions in ("relative", "rope", "sincos+relative")

    def patch_grid(self, image_size: tuple[int, ...]) -> tuple[int, int]:
        """Returns the rows and columns of patch tokens that an image of this size gives."""
        return image_size[0] // self.patch_stride, image_size[1] // self.patch_stride

    def token_coords(self, rows: int, columns: int) -> Coords:
        """Returns the row and column of each token that `embed` gives for this grid of patches."""
        from vit_jax.models.places import grid_places

        return grid_places(rows, columns, len(self.learned), self.registers)


ModernViT = ViT
