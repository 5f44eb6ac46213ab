"""Multi-head attention (Vaswani et al. 2017, "Attention Is All You Need", section 3.2).

    Attention(Q, K, V) = softmax(Q K^T / sqrt(head_dim)) V

Every token asks a question (its query), advertises what it holds (its key), and offers content
(its value). A token's output is the mean of all values, weighted by how well each key answers
its query. This is the only place in a Transformer where tokens exchange information.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vit_jax.models.places import Coords
from vit_jax.models.qk_norm import QKNorm
from vit_jax.models.relative import Bias, RelativeBias
from vit_jax.models.rope import rotated
from vit_jax.models.windows import Windows

Queries = Float[Array, "batch queries heads head_dim"]
Keys = Float[Array, "batch keys heads head_dim"]
Mask = Bool[Array, "#batch 1 #queries keys"]  # True where a query may look at a key.


def attention_weights(
    query: Queries, key: Keys, mask: Mask | None = None, bias: Bias | None = None
) -> Float[Array, "batch heads queries keys"]:
    """How much each query attends to each key. Every row sums to 1."""
    # A dot product of head_dim terms has a standard deviation of sqrt(head_dim). Without the
    # scale, wide heads would start with a saturated softmax, which passes almost no gradient.
    head_dim = query.shape[-1]
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * head_dim**-0.5
    scores = scores.astype(jnp.float32)  # 16 bits are too few for a softmax.
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        # Not -inf: a row with every key masked would then be 0 / 0.
        scores = jnp.where(mask, scores, -1e30)
    return jax.nn.softmax(scores, axis=-1)


class Attention(nn.Module):
    """Tokens `x` gather information from tokens `context`. In self-attention they are the same.

    The width is cut into `num_heads` slices that attend independently, so that one token can
    look at several places at once for the cost of looking at one.
    """

    width: int
    num_heads: int
    dropout: float = 0.0

    # Options from later papers, which a first reading can skip. Each has a short file of its own.
    use_qk_norm: bool = False
    rope_coords: Coords | None = None  # The tokens' rows and columns, for rotary positions.
    relative_coords: Coords | None = None  # The same, for a relative position bias.
    windows: Windows | None = None

    def setup(self) -> None:
        self.query = nn.Dense(self.width)
        self.key = nn.Dense(self.width)
        self.value = nn.Dense(self.width)
        self.out = nn.Dense(self.width)
        self.drop = nn.Dropout(self.dropout)
        if self.use_qk_norm:
            self.norm = QKNorm()
        if self.relative_coords is not None:
            self.relative = RelativeBias(self.num_heads)

    def __call__(
        self,
        x: Float[Array, "batch queries features"],
        context: Float[Array, "batch keys features"],
        mask: Mask | None = None,
        *,
        train: bool,
    ) -> Float[Array, "batch queries width"]:
        key, value = self.keys_and_values(context)
        return self.read(x, key, value, mask, train=train)

    def keys_and_values(self, context: Float[Array, "batch keys features"]) -> tuple[Keys, Keys]:
        """What the context offers. A decoder computes this once for each token, and keeps it."""
        return self.split_heads(self.key(context)), self.split_heads(self.value(context))

    def read(
        self,
        x: Float[Array, "batch queries features"],
        key: Keys,
        value: Keys,
        mask: Mask | None,
        *,
        train: bool,
    ) -> Float[Array, "batch queries width"]:
        """Every head attends. Their results are joined side by side, and mixed by one layer."""
        query = self.split_heads(self.query(x))
        if self.use_qk_norm:
            query, key = self.norm(query, key)
        if self.rope_coords is not None:
            query, key = rotated(query, self.rope_coords), rotated(key, self.rope_coords)
        attend = self.attend if self.windows is None else self.attend_in_windows
        heads = attend(query, key, value, mask, train=train)
        return self.out(heads.reshape(*x.shape[:2], self.width))

    def attend(
        self, query: Queries, key: Keys, value: Keys, mask: Mask | None, *, train: bool
    ) -> Queries:
        """The equation at the top of this file."""
        if (bias := self.score_bias()) is None:
            weights = attention_weights(query, key, mask)  # [batch, heads, queries, keys]
        else:
            weights = attention_weights(query, key, mask, bias)
        self.sow("intermediates", "attention", weights)  # Kept only if the caller asks for it.
        weights = self.drop(weights.astype(value.dtype), deterministic=not train)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value)

    def attend_in_windows(
        self, query: Queries, key: Keys, value: Keys, mask: Mask | None, *, train: bool
    ) -> Queries:
        """A mask, a bias and a drawing of the weights each need every pair of tokens."""
        assert self.windows
        is_drawn = self.is_mutable_collection("intermediates")
        if mask is None and self.relative_coords is None and not is_drawn:
            return self.windows.attend(partial(self.attend, train=train), query, key, value)
        near = self.windows.mask(key.shape[1])
        return self.attend(query, key, value, near if mask is None else near & mask, train=train)

    def score_bias(self) -> Bias | None:
        """What is added to the scores before the softmax. The original Transformer adds nothing."""
        return None if self.relative_coords is None else self.relative(self.relative_coords)

    def split_heads(
        self, x: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch tokens heads head_dim"]:
        return x.reshape(*x.shape[:2], self.num_heads, self.width // self.num_heads)
