"""Dynamic Tanh in place of every norm (Zhu et al. 2025, arXiv:2503.10622).

python main.py --config=quickstart --workdir=/tmp/tanh \\
  --config.model.norm=examples/dynamic_tanh.py:DynamicTanh
python main.py evaluate /tmp/tanh --code=examples/dynamic_tanh.py
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


class DynamicTanh(nn.Module):
    """Computes scale * tanh(alpha * x) + bias, which limits large values with no statistics."""

    # Each field is a config key: --config.model.alpha=0.8.
    alpha: float = 0.5  # Where the learned alpha starts.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        alpha = self.param("alpha", nn.initializers.constant(self.alpha), ())
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        rows = jnp.tanh(alpha * x).reshape(-1, x.shape[-1])  # One row for each token.
        return (scale[None] * rows + bias[None]).reshape(x.shape)
