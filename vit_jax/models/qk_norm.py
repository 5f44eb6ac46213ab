"""A norm on each head's queries and keys (Dehghani et al. 2023, arXiv:2302.05442, section 2).

At high learning rates, queries and keys can grow until each softmax picks a single key and passes
no gradient. With their size fixed, only a learned gain can sharpen it.
"""

import flax.linen as nn
from jaxtyping import Array


class QKNorm(nn.Module):
    @nn.compact
    def __call__(self, query: Array, key: Array) -> tuple[Array, Array]:
        """One gain serves all heads. A bias on the keys would not change the softmax."""
        query_norm, key_norm = (nn.LayerNorm(use_bias=False, name=n) for n in ("query", "key"))
        return query_norm(query), key_norm(key)
