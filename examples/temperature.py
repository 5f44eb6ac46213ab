"""Attention with a learned temperature: each head learns how sharply to look.

python main.py --config=quickstart --workdir=/tmp/temperature \\
  --config.model.attention=examples/temperature.py:TemperatureAttention
python main.py evaluate /tmp/temperature --code=examples/temperature.py
"""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.models import Attention


class TemperatureAttention(Attention):
    """softmax(Q K^T / (t sqrt(head_dim))) V, with a temperature t for each head."""

    # Each new field is a config key: --config.model.temperature=2.
    temperature: float = 1.0  # Where t starts.

    def setup(self) -> None:
        super().setup()
        # Learning the logarithm keeps the temperature above zero.
        start = nn.initializers.constant(math.log(self.temperature))
        self.log_temperature = self.param("log_temperature", start, (self.num_heads,))

    def attend(
        self, query: Array, key: Array, value: Array, mask: Array | None, *, train: bool
    ) -> Array:
        # Dividing the queries divides the scores. They are [batch, tokens, heads, head_dim].
        query = query / jnp.exp(self.log_temperature)[None, None, :, None]
        return super().attend(query, key, value, mask, train=train)
