"""The encoder-decoder Transformer (Vaswani et al. 2017), of which the ViT keeps the first half.

The encoder reads the whole source sentence. The decoder writes the target one token at a time,
looking back at what it has written, and across at what the encoder read.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.data.special_tokens import PAD
from vit_jax.models.blocks import Mlp, Tokens
from vit_jax.models.options import Attention, EncoderBlock
from vit_jax.models.positions import sinusoids

KeysAndValues = tuple[Array, Array]  # Each is [batch, keys, heads, head_dim].


class DecoderAttention(Attention):
    """Attention to keys and values that were computed earlier, by `keys_and_values`."""

    def read(self, x: Tokens, key: Array, value: Array, mask: Array, *, train: bool) -> Tokens:
        """The second half of `__call__`."""
        query = self.split_heads(self.query(x))
        heads = self.attend(query, key, value, mask, train=train)
        return self.out(heads.reshape(x.shape))


class DecoderBlock(nn.Module):
    """An encoder block with a mask on the future, and cross-attention before its MLP."""

    width: int
    num_heads: int
    mlp_ratio: float
    activation: str
    norm_eps: float
    pre_norm: bool
    dropout: float
    residual_dropout: float
    counts_as_block: ClassVar = True

    def setup(self) -> None:
        self.attn = DecoderAttention(self.width, self.num_heads, self.dropout)
        self.cross = DecoderAttention(self.width, self.num_heads, self.dropout)
        self.mlp = Mlp(round(self.width * self.mlp_ratio), self.activation, self.dropout)
        self.attn_norm = nn.LayerNorm(self.norm_eps)
        self.cross_norm = nn.LayerNorm(self.norm_eps)
        self.mlp_norm = nn.LayerNorm(self.norm_eps)
        self.drop = nn.Dropout(self.residual_dropout)

    def __call__(
        self,
        x: Tokens,
        source: KeysAndValues,
        source_mask: Array,
        cache: KeysAndValues | None,
        start: Any,
        *,
        train: bool,
    ) -> tuple[Tokens, KeysAndValues]:
        """`x` is the target from position `start` on. `cache` holds what came before it."""

        def add_and_norm(x: Array, norm: nn.LayerNorm, layer: Callable[[Array], Array]) -> Array:
            if self.pre_norm:
                return x + self.drop(layer(norm(x)), deterministic=not train)
            return norm(x + self.drop(layer(x), deterministic=not train))

        key, value = self.attn.keys_and_values(self.attn_norm(x) if self.pre_norm else x)
        if cache is not None:
            key = jax.lax.dynamic_update_slice_in_dim(cache[0], key, start, axis=1)
            value = jax.lax.dynamic_update_slice_in_dim(cache[1], value, start, axis=1)
        # A position sees itself and those before it. This mask hides the target's padding too,
        # which comes last. Padding does ask queries, but the loss ignores their answers.
        causal = jnp.arange(key.shape[1])[None] <= start + jnp.arange(x.shape[1])[:, None]

        def look_back(y: Array) -> Array:
            return self.attn.read(y, key, value, causal[None, None], train=train)

        def look_across(y: Array) -> Array:
            # The beams of a search share their sentence's keys, as so many more queries.
            queries = y.reshape(len(source_mask), -1, self.width)
            return self.cross.read(queries, *source, source_mask, train=train).reshape(y.shape)

        x = add_and_norm(x, self.attn_norm, look_back)
        x = add_and_norm(x, self.cross_norm, look_across)
        return add_and_norm(x, self.mlp_norm, lambda y: self.mlp(y, train=train)), (key, value)


class Transformer(nn.Module):
    """Gives, at each target position, logits for the next token. The defaults are the paper's."""

    vocab_size: int  # One vocabulary serves both languages.
    width: int = 512
    depth: int = 6  # The encoder and the decoder each have this many blocks.
    num_heads: int = 8
    mlp_ratio: float = 4.0
    activation: str = "relu"
    norm_eps: float = 1e-6
    pre_norm: bool = False
    residual_dropout: float = 0.1  # On the embeddings and on each sub-layer's output (section 5.4).
    dropout: float = 0.0  # As in the ViT: on the attention weights and inside the MLP.

    def setup(self) -> None:
        shared = ("num_heads", "mlp_ratio", "activation", "norm_eps", "pre_norm")
        fields = {name: getattr(self, name) for name in (*shared, "dropout", "residual_dropout")}
        small = nn.initializers.normal(self.width**-0.5)
        self.tokens = nn.Embed(self.vocab_size, self.width, embedding_init=small)
        self.encoder = [EncoderBlock(**fields) for _ in range(self.depth)]
        self.decoder = [DecoderBlock(self.width, **fields) for _ in range(self.depth)]
        self.drop = nn.Dropout(self.residual_dropout)
        if self.pre_norm:  # Post-norm blocks end in a norm of their own.
            self.encoder_norm = nn.LayerNorm(self.norm_eps)
            self.decoder_norm = nn.LayerNorm(self.norm_eps)

    def __call__(
        self, source: Int[Array, "batch source"], target: Int[Array, "batch target"], *, train: bool
    ) -> Float[Array, "batch target vocab"]:
        """In training, `target` is the true one behind <sos>, so all positions learn at once."""
        x, _ = self.decode(target, *self.encode(source, train=train), train=train)
        return self.logits(x)

    def encode(
        self, source: Int[Array, "batch source"], *, train: bool
    ) -> tuple[list[KeysAndValues], Array]:
        """Returns each decoder block's keys and values of the source, and the source's mask."""
        mask = (source != PAD)[:, None, None]
        x = self.embed(source, sinusoids(source.shape[1], self.width), train=train)
        for block in self.encoder:
            x = block(x, mask, train=train)
        x = self.encoder_norm(x) if self.pre_norm else x
        return [block.cross.keys_and_values(x) for block in self.decoder], mask

    def decode(
        self,
        target: Int[Array, "batch tokens"],
        source: list[KeysAndValues],
        source_mask: Array,
        caches: list[KeysAndValues] | None = None,
        start: Any = 0,
        *,
        train: bool,
    ) -> tuple[Tokens, list[KeysAndValues]]:
        """With `caches`, `target` need only be the newest token, whose position is `start`."""
        table = sinusoids(caches[0][0].shape[1] if caches else target.shape[1], self.width)
        positions = jax.lax.dynamic_slice_in_dim(table, start, target.shape[1])
        x = self.embed(target, positions, train=train)
        updated = []
        for index, block in enumerate(self.decoder):
            cache = caches[index] if caches else None
            x, cache = block(x, source[index], source_mask, cache, start, train=train)
            updated.append(cache)
        return self.decoder_norm(x) if self.pre_norm else x, updated

    def embed(self, tokens: Int[Array, "batch tokens"], positions: Any, *, train: bool) -> Tokens:
        x = self.tokens(tokens) * self.width**0.5  # Now about as large as the positions.
        return self.drop(x + positions[None].astype(x.dtype), deterministic=not train)

    def logits(self, x: Float[Array, "*shape width"]) -> Float[Array, "*shape vocab"]:
        """Tied weights (section 3.4): a token scores by how like its embedding the output is."""
        return self.tokens.attend(x)
