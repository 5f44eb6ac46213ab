"""A norm on each head's queries and keys (Dehghani et al. 2023, arXiv:2302.05442, section 2).

At high learning rates, queries and keys can grow until each softmax picks a single key and passes
no gradient. With their size fixed, only a learned gain can sharpen it.
"""

from collections.abc import Callable

import flax.linen as nn
from jaxtyping import Array


class QKNorm(nn.Module):
    norm_cls: Callable[..., nn.Module] = nn.LayerNorm

    @nn.compact
    def __call__(self, query: Array, key: Array) -> tuple[Array, Array]:
        """Normalises both, with one gain for all heads."""
        # LayerNorm goes without its bias, since a bias on the keys would not change the softmax.
        fields = {"use_bias": False} if self.norm_cls is nn.LayerNorm else {}
        query = self.norm_cls(**fields, name="query")(query)
        key = self.norm_cls(**fields, name="key")(key)
        return query, key
