"""Attention on an NVIDIA GPU. `table.py` swaps it in."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.runtime.kernels import formulas
from vit_jax.runtime.kernels.unread import kernel_for_each


def has_fused_attention(devices: Sequence[Any]) -> bool:
    """Says whether these GPUs are Ampere or later, as cuDNN's attention needs."""
    capabilities = [str(getattr(device, "compute_capability", "")) for device in devices]
    # ROCm gives "gfx..." in place of a number.
    return all(re.fullmatch(r"([89]|\d\d)\.\d+", each) for each in capabilities)


def suits_cudnn(query: Array, key: Array, mask: Array | None) -> bool:
    """Says whether cuDNN's attention takes inputs of these shapes, and is not known to fail."""
    _, tokens, _, head_dim = query.shape
    is_plain_self_attention = mask is None and query.shape == key.shape
    is_supported = is_plain_self_attention and head_dim % 8 == 0 and head_dim <= 128
    # On an H100, cuDNN's backward pass reads keys in tiles of 128, and leaves the empty half of a
    # last tile of 64 unmasked. A query whose scores are all below about -89 then gets a gradient of
    # NaN. The report is github.com/pytorch/pytorch/issues/196678, and NVIDIA gives the cause in
    # github.com/NVIDIA/cudnn-frontend/pull/628.
    padded_tokens = tokens + tokens % 2
    may_give_nan = padded_tokens % 128 == 64
    return is_supported and not may_give_nan


@kernel_for_each("query")
def fused_attention(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    """Runs cuDNN's flash attention, which never stores the weights and needs 16-bit inputs."""
    if query.dtype != jnp.bfloat16 or not suits_cudnn(query, key, mask):
        return formulas.attention(query, key, value, mask)
    batch, tokens = query.shape[:2]
    if tokens % 2 == 0:
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    # JAX always hands cuDNN a bias, if an empty one, and its gradient then needs an even length.
    padded = [jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in (query, key, value)]
    lengths = jnp.full(batch, tokens, jnp.int32)
    output = jax.nn.dot_product_attention(
        *padded, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return output[:, :tokens]
