"""Multi-head attention (Vaswani et al. 2017, "Attention Is All You Need", section 3.2).

    Attention(Q, K, V) = softmax(Q K^T / sqrt(head_dim)) V

Every token asks a question (its query), advertises what it holds (its key), and offers content
(its value). A token's output is the mean of all values, weighted by how well each key answers
its query. This is the only place in a Transformer where tokens exchange information.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# A type names each array's axes. An axis with a # may have the length 1, and is then broadcast.
Queries = Float[Array, "batch queries heads head_dim"]
Keys = Float[Array, "batch keys heads head_dim"]
Mask = Bool[Array, "#batch 1 #queries keys"]  # True where a query may look at a key.
Bias = Float[Array, "#batch heads queries keys"]


def attention_weights(
    query: Queries, key: Keys, mask: Mask | None = None, bias: Bias | None = None
) -> Float[Array, "batch heads queries keys"]:
    """Returns how much each query attends to each key. Every row sums to 1."""
    # A dot product of head_dim terms has a standard deviation of sqrt(head_dim). Without the
    # scale, wide heads would start with a saturated softmax, which passes almost no gradient.
    head_dim = query.shape[-1]
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * head_dim**-0.5
    scores = scores.astype(jnp.float32)  # 16 bits are too few for a softmax.
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        # With -inf in place of -1e30, a row with every key masked would be 0 / 0.
        scores = jnp.where(mask, scores, -1e30)
    return jax.nn.softmax(scores, axis=-1)


class MultiHeadAttention(nn.Module):
    """Tokens `x` gather information from tokens `context`. In self-attention they are the same.

    The width is cut into `num_heads` slices that attend independently, so that one token can
    look at several places at once for the cost of looking at one.
    """

    width: int
    num_heads: int
    dropout: float = 0.0

    def setup(self) -> None:
        self.query = nn.Dense(self.width)
        self.key = nn.Dense(self.width)
        self.value = nn.Dense(self.width)
        self.out = nn.Dense(self.width)
        self.drop = nn.Dropout(self.dropout)

    def __call__(
        self,
        x: Float[Array, "batch queries features"],
        context: Float[Array, "batch keys features"],
        mask: Mask | None = None,
        *,
        train: bool,
    ) -> Float[Array, "batch queries width"]:
        key = self.split_heads(self.key(context))
        value = self.split_heads(self.value(context))
        query = self.split_heads(self.query(x))
        heads = self.attend(query, key, value, mask, train=train)
        # The heads' results are joined side by side, and one layer mixes them.
        return self.out(heads.reshape(*x.shape[:2], self.width))

    def attend(
        self, query: Queries, key: Keys, value: Keys, mask: Mask | None, *, train: bool
    ) -> Queries:
        """Computes softmax(Q K^T / sqrt(head_dim)) V in every head."""
        weights = attention_weights(query, key, mask, self.score_bias())
        self.sow("intermediates", "attention", weights)  # Kept only if the caller asks for it.
        weights = self.drop(weights.astype(value.dtype), deterministic=not train)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value)

    def split_heads(
        self, x: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch tokens heads head_dim"]:
        return x.reshape(*x.shape[:2], self.num_heads, self.width // self.num_heads)

    def score_bias(self) -> Bias | None:
        """Returns what is added to the scores before the softmax. The paper adds nothing."""
        return None


# `Attention`, the subclass in `options.py`, can be imported from this file too.
from vit_jax.models import __getattr__  # noqa: E402, F401
