"""SwiGLU (Shazeer 2020, arXiv:2002.05202): an MLP in which one layer gates another.

    project(silu(gate(x)) * expand(x))

A product lets a unit answer to two things at once, which a single activation cannot do.
"""

import flax.linen as nn

from vit_jax.models.blocks import Mlp, Tokens


class SwiGlu(Mlp):
    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        hidden = max(1, round(self.hidden * 2 / 3))  # Three matrices then cost what two did.
        drop = nn.Dropout(self.dropout, deterministic=not train)
        y = nn.silu(nn.Dense(hidden, name="gate")(x)) * nn.Dense(hidden, name="expand")(x)
        return drop(nn.Dense(x.shape[-1], name="project")(drop(y)))
