"""The encoder block: attention mixes the tokens, then an MLP works on each token alone.

Both sit on residual branches, so a block only has to learn a correction to its input.

    pre-norm  (the ViT, Dosovitskiy et al. 2021, eq. 2 and 3):    x + f(LayerNorm(x))
    post-norm ("Add & Norm", Vaswani et al. 2017, section 3.1):   LayerNorm(x + f(x))

Pre-norm leaves a path from input to output that nothing rescales, so deep stacks train easily.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from vit_jax.models.attention import Attention, Mask

Tokens = Float[Array, "batch tokens width"]


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """x times the probability that a standard normal variable is below x: a smooth ReLU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


# Weights are tied to the form that they were trained with, so a model records its own.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": nn.gelu,
    "relu": nn.relu,
}


class Mlp(nn.Module):
    """Widens each token, applies the non-linearity, and narrows it again."""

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


class EncoderBlock(nn.Module):
    """Self-attention and an MLP, each with a norm and a residual connection."""

    num_heads: int
    mlp_ratio: float = 4.0
    activation: str = "gelu"
    norm_eps: float = 1e-6
    pre_norm: bool = True
    dropout: float = 0.0  # On the attention weights, and after each layer of the MLP.
    residual_dropout: float = 0.0  # On each branch's output, as in the original Transformer.
    drop_path: float = 0.0  # Stochastic depth (Huang et al. 2016).
    layer_scale: bool = False  # A learned gain on each branch (Touvron et al. 2021), as in DINOv2.
    attention_cls: Callable[..., nn.Module] = Attention  # Or a layer of your own.
    mlp_cls: Callable[..., nn.Module] = Mlp

    @nn.compact
    def __call__(self, x: Tokens, mask: Mask | None = None, *, train: bool) -> Tokens:
        width = x.shape[-1]
        attn_norm = nn.LayerNorm(self.norm_eps, name="attn_norm")
        attn = self.attention_cls(width, self.num_heads, self.dropout, name="attn")
        mlp_norm = nn.LayerNorm(self.norm_eps, name="mlp_norm")
        mlp = self.mlp_cls(round(width * self.mlp_ratio), self.activation, self.dropout, name="mlp")

        def branch(y: Array, name: str) -> Array:
            if self.layer_scale:
                y = y * self.param(f"{name}_scale", nn.initializers.ones, (width,))[None, None]
            # Stochastic depth is dropout with one draw for an example's whole branch.
            y = nn.Dropout(self.drop_path, broadcast_dims=(1, 2))(y, deterministic=not train)
            return nn.Dropout(self.residual_dropout)(y, deterministic=not train)

        if self.pre_norm:
            y = attn_norm(x)
            x = x + branch(attn(y, y, mask, train=train), "attn")
            return x + branch(mlp(mlp_norm(x), train=train), "mlp")
        x = attn_norm(x + branch(attn(x, x, mask, train=train), "attn"))
        return mlp_norm(x + branch(mlp(x, train=train), "mlp"))
