"""The encoder block: attention mixes the tokens, then an MLP works on each token alone.

    x = x + Attention(LayerNorm(x))        (Dosovitskiy et al. 2021, equation 2)
    x = x + MLP(LayerNorm(x))              (equation 3)

Both sit on residual branches, so a block only has to learn a correction to its input. The norms
are inside the branches ("pre-norm"). That leaves a path from input to output that nothing
rescales, so deep stacks train easily.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from vit_jax.models.attention import Mask, MultiHeadAttention

Tokens = Float[Array, "batch tokens width"]


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns x times the probability that a standard normal variable is below x: a smooth ReLU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


# Weights are tied to the activation that they were trained with, so a model records its name.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": nn.gelu,
    "relu": nn.relu,
}


class Mlp(nn.Module):
    """Widens each token, applies the non-linearity, and narrows the token again."""

    hidden: int
    activation: str = "gelu"
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        drop = nn.Dropout(self.dropout, deterministic=not train)
        y = nn.Dense(self.hidden, name="expand")(x)  # [batch, tokens, hidden]
        y = drop(self.activate(y))
        return drop(nn.Dense(x.shape[-1], name="project")(y))

    def activate(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return ACTIVATIONS[self.activation](x)


class Block(nn.Module):
    """Self-attention and an MLP, each with a norm and a residual connection."""

    num_heads: int
    mlp_ratio: float = 4.0
    activation: str = "gelu"
    norm_eps: float = 1e-6
    dropout: float = 0.0  # On the attention weights, and after each layer of the MLP.
    attention_cls: Callable[..., nn.Module] = MultiHeadAttention
    mlp_cls: Callable[..., nn.Module] = Mlp

    @nn.compact
    def __call__(self, x: Tokens, mask: Mask | None = None, *, train: bool) -> Tokens:
        attn_norm, attn, mlp_norm, mlp = self.make_layers(width=x.shape[-1])
        y = attn_norm(x)
        x = x + attn(y, y, mask, train=train)
        return x + mlp(mlp_norm(x), train=train)

    # Subclasses replace these two. `nowrap` tells Flax that they make layers and compute nothing.

    @nn.nowrap
    def make_layers(self, width: int) -> tuple[Callable[..., Array], ...]:
        attn_norm = self.make_norm("attn_norm")
        attn = self.attention_cls(width, self.num_heads, self.dropout, name="attn")
        mlp_norm = self.make_norm("mlp_norm")
        mlp = self.mlp_cls(round(width * self.mlp_ratio), self.activation, self.dropout, name="mlp")
        return attn_norm, attn, mlp_norm, mlp

    @nn.nowrap
    def make_norm(self, name: str) -> nn.Module:
        return nn.LayerNorm(self.norm_eps, name=name)


# `EncoderBlock`, the subclass in `options.py`, can be imported from this file too.
from vit_jax.models import __getattr__  # noqa: E402, F401
