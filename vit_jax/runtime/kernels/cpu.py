"""The model's operations, arranged for XLA's CPU backend. `table.py` swaps them in.

XLA has a fast matrix kernel and a slow one, and takes the fast one only for two-dimensional or
batch-first operands whose left side is not transposed. The backward pass that JAX derives also
stores and rereads more than it must. So most of these functions spell out their own gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from vit_jax.runtime.kernels import formulas

FEW_TOKENS = 128  # Below this many, `attention` here is always faster than `blockwise.py`'s.
Product = Callable[..., Array]  # `_product`, or the one in `bfloat16.py`.


def _product(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    return a @ b.mT if transpose_b else a @ b


def _transposed_product(a: Array, b: Array, product: Product) -> Array:
    """Returns a^T b. The barriers make XLA transpose the narrower operand, for the fast kernel."""
    if a.shape[-1] <= b.shape[-1]:
        return product(optimization_barrier(a.mT), b)
    return optimization_barrier(product(optimization_barrier(b.mT), a)).mT


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Array, kernel: Array, product: Product = _product) -> Array:
    return product(x, kernel)


def _matmul_backward(product: Product, saved: Any, grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return product(grad, kernel, transpose_b=True), _transposed_product(x, grad, product)


matmul.defvjp(lambda x, kernel, product: (product(x, kernel), (x, kernel)), _matmul_backward)


def _summed_over_batch(x: Array) -> Array:
    """Sums by a product with two rows of ones. A sum, or one row, can be ten times as slow."""
    sums = optimization_barrier(jnp.ones((2, len(x)), x.dtype) @ x.reshape(len(x), -1))
    return sums[0].reshape(1, *x.shape[1:])


@jax.custom_vjp
def repeated(like: Array, bias: Array) -> Array:
    """Returns a copy of the bias for each row of `like`."""
    return jnp.broadcast_to(bias, like.shape)


repeated.defvjp(
    lambda like, bias: (repeated(like, bias), None),
    lambda _, grad: (None, _summed_over_batch(grad)[0]),
)


def _standardize_forward(x: Array, epsilon: Array | float) -> tuple[Array, tuple[Array, Array]]:
    x = x - x.mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)
    y = x * inverse_std
    return y, (y, inverse_std)


@jax.custom_vjp
def standardize(x: Array, epsilon: Array | float) -> Array:
    """LayerNorm without its scale and bias."""
    return _standardize_forward(x, epsilon)[0]


def _standardize_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, None]:
    y, inverse_std = saved
    along_y = (grad * y).mean(-1, keepdims=True)
    return inverse_std * (grad - grad.mean(-1, keepdims=True) - y * along_y), None


standardize.defvjp(_standardize_forward, _standardize_backward)


@jax.custom_vjp
def gelu(x: Array) -> Array:
    return formulas.gelu(x)


def _gelu_backward(x: Array, grad: Array) -> tuple[Array]:
    # The flipped sign makes XLA compute erf again here, which is cheaper than storing it.
    below = 0.5 - 0.5 * jax.lax.erf(x * -(0.5**0.5))
    return (grad * (below + x * jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5),)


gelu.defvjp(lambda x: (formulas.gelu(x), x), _gelu_backward)


def attention(
    query: Array, key: Array, value: Array, mask: Any, bias: Any = None, product: Any = _product
) -> Array:
    """`Attention.attend` without dropout, with the heads moved next to the batch."""
    dtype = value.dtype
    query, key, value = (x.swapaxes(1, 2).astype(jnp.float32) for x in (query, key, value))
    bias = bias if bias is None else bias.astype(jnp.float32)
    output = _attention(product, query * query.shape[-1] ** -0.5, key, value, mask, bias)
    return output.swapaxes(1, 2).astype(dtype)


def _attention_forward(
    product: Product, query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None
) -> tuple[Array, tuple[Array | None, ...]]:
    # The barrier leaves transposing the key to the product, which is faster.
    scores = product(query, optimization_barrier(key), transpose_b=True)
    scores = scores if bias is None else scores + bias
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)
    # The softmax's division moves to the output, which is smaller than the weights.
    exps = jnp.exp(scores - scores.max(-1, keepdims=True))
    inverse_sum = 1 / exps.sum(-1, keepdims=True)
    output = product(exps, value) * inverse_sum
    return output, (query, key, value, mask, bias, exps, inverse_sum, output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(product: Product, *inputs: Any) -> Array:
    return _attention_forward(product, *inputs)[0]


def _attention_backward(product: Product, saved: Any, grad: Array) -> tuple[Array | None, ...]:
    query, key, value, mask, bias, exps, inverse_sum, output = saved
    grad = grad * inverse_sum
    weight_grad = product(grad, value, transpose_b=True)
    score_grad = exps * (weight_grad - (grad * output).sum(-1, keepdims=True))
    if mask is not None:
        score_grad = jnp.where(mask, score_grad, 0)
    key_grad = product(optimization_barrier(query.mT), score_grad).mT
    value_grad = product(optimization_barrier(grad.mT), exps).mT
    bias_grad = None
    if bias is not None:
        bias_grad = _summed_over_batch(score_grad) if len(bias) == 1 else score_grad
    return product(score_grad, key), key_grad, value_grad, None, bias_grad


_attention.defvjp(_attention_forward, _attention_backward)


def patches(x: Array, size: tuple[int, ...]) -> Array:
    """[batch, rows, columns, channels] -> [batch, patch rows, patch columns, values in a patch]."""
    batch, rows, columns, channels = x.shape
    grid = (batch, rows // size[0], columns // size[1])
    x = x.reshape(batch, grid[1], size[0], grid[2], size[1] * channels)
    return x.swapaxes(2, 3).reshape(*grid, -1)
