"""Kernels whose products take bfloat16 numbers, and sum them in float32.

Everything else stays in float32: the norms, the softmax, the residual stream and the head.
Inference in bfloat16 uses these kernels everywhere. Training uses them on a CPU, which has
instructions for such products but for no other arithmetic in bfloat16.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from vit_jax.cache import digest
from vit_jax.runtime.kernels import LayerOptions, blockwise, cpu, gpu, guard
from vit_jax.runtime.kernels.table import Kernel, attention_kernel, with_bias
from vit_jax.runtime.kernels.unread import kernel_for_each


def product(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    """Rounds both operands to bfloat16, and returns a b, or a b^T, in float32.

    With `transpose_b`, the product reads `b` where it lies. Passing `b.mT` would copy it first.
    """
    axes = "...ik,...jk->...ij" if transpose_b else "...ik,...kj->...ij"
    multiply = functools.partial(jnp.einsum, axes, preferred_element_type=jnp.float32)
    if jax.default_backend() != "cpu":
        return multiply(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
    output = multiply(_cpu_operand(a), _cpu_operand(b))
    # Without the barrier, XLA folds a later transpose into the product, and then cannot run it.
    return jax.lax.optimization_barrier(output)


def _cpu_operand(x: Array) -> Array:
    """XLA uses a CPU's bfloat16 instructions only on operands that are stored row by row."""
    x = to_bfloat16(x) if x.dtype == jnp.float32 else x.astype(jnp.bfloat16)
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


@jax.custom_jvp
def to_bfloat16(x: Array) -> Array:
    """Rounds float32 numbers as `astype` does, which is twice as slow on a CPU in jax 0.10.

    A bfloat16 number is the upper half of a float32 number's bits.
    """
    bits = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7).view(jnp.uint32)
    return (bits >> 16).astype(jnp.uint16).view(jnp.bfloat16)


# Bits have no derivative, so a gradient of a gradient would be zero without this rule.
to_bfloat16.defjvps(lambda tangent, output, x: tangent.astype(jnp.bfloat16))


@kernel_for_each("row")
def bfloat16_affine(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return with_bias(cpu.matmul(rows, kernel, product), bias, x.shape)


@kernel_for_each("query")
def bfloat16_attention(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    return cpu.attention(query, key, value, mask, product=product)


@kernel_for_each("query")
def bfloat16_gpu_attention(
    query: Array, key: Array, value: Array, mask: Array | None = None
) -> Array:
    """Uses cuDNN for the shapes that suit it."""
    if not gpu.suits_cudnn(query, key, mask):
        return bfloat16_attention(query, key, value, mask)
    inputs = [x.astype(jnp.bfloat16) for x in (query, key, value)]
    return gpu.fused_attention(*inputs).astype(jnp.float32)


def _dense(layer: nn.Dense, x: Array) -> Array | None:
    params = nn.unbox(layer.variables["params"])
    is_usual = guard.only_sets(layer, "features", "use_bias")
    fits = params["kernel"].shape == (x.shape[-1], layer.features)
    if _is_head(layer.name or "") or not (is_usual and fits):
        return None
    return bfloat16_affine(x, params["kernel"], params["bias"] if layer.use_bias else None)


def _is_head(layer_name: str) -> bool:
    return layer_name.endswith("head")


def with_bfloat16(layers: LayerOptions) -> LayerOptions:
    """Returns these options, with the dense layers' and the attention's products in bfloat16."""

    def attention(query: Array, key: Array, *others: Any) -> Array | None:
        """On a CPU, leaves long sequences to the kernel that needs only linear memory."""
        if layers.kernels_for == "gpu":
            return bfloat16_gpu_attention(query, key, *others)
        is_long = layers.kernels_for == "cpu" and blockwise.is_faster(query, key)
        return None if is_long else bfloat16_attention(query, key, *others)

    kernels = Kernel(nn.Dense, "__call__", _dense), attention_kernel(attention)
    return dataclasses.replace(layers, first_kernels=kernels)


def signature() -> str:
    """Hashes the code that decides what is rounded, for the keys of caches."""
    return digest(Path(__file__).read_bytes())


def rounded(weights: dict[str, Any]) -> dict[str, Any]:
    """Rounds the dense layers' matrices once, so that inference need not do it for each batch."""
    result = dict(weights)
    for name, array in weights.items():
        layer_name, _, kind = name.rpartition("/")
        if array.ndim == 2 and kind == "kernel" and not _is_head(layer_name):
            result[name] = array.astype(jnp.bfloat16)
    return result
