"""The model's operations, arranged for XLA's CPU backend. `table.py` swaps them in.

XLA has a fast matrix kernel and a slow one, and takes the fast one only for two-dimensional or
batch-first operands whose left side is not transposed. What it derives for a backward pass also
stores and rereads more than it must. So most of these spell out their own gradient.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from vit_jax.runtime.kernels import formulas


def _transposed_product(a: Array, b: Array) -> Array:
    """a^T b. The barriers make XLA really transpose the narrower operand, for the fast kernel."""
    if a.shape[-1] <= b.shape[-1]:
        return optimization_barrier(a.mT) @ b
    return optimization_barrier(optimization_barrier(b.mT) @ a).mT


@jax.custom_vjp
def matmul(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _matmul_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return grad @ kernel.mT, _transposed_product(x, grad)


matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)


@jax.custom_vjp
def stored(x: Array) -> Array:
    """`x`, written to memory once, and its gradient too.

    XLA computes cheap element-wise steps again for each reader, however long their chain, and
    barriers do not stop it. It never repeats a division, so this divides by 1.
    """
    return x / (1 + 0 * x)


stored.defvjp(lambda x: (stored(x), None), lambda _, grad: (stored(grad),))


def unfused(x: Array) -> Array:
    """`x`, by a rounding that changes nothing, and that XLA cannot fuse with a product.

    A product that is fused with the norm before it keeps a buffer of its own, in every layer.
    """
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)


def _standardize_forward(x: Array, epsilon: Array | float) -> tuple[Array, tuple[Array, Array]]:
    x = x - x.mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)
    return (y := x * inverse_std), (y, inverse_std)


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
    # With the sign turned, XLA computes erf again here. That is cheaper than storing it.
    below = 0.5 - 0.5 * jax.lax.erf(x * -(0.5**0.5))
    return (grad * (below + x * jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5),)


gelu.defvjp(lambda x: (formulas.gelu(x), x), _gelu_backward)


def attention(
    query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None = None
) -> Array:
    """`Attention.attend` without dropout, with the heads moved next to the batch."""
    dtype = value.dtype
    query, key, value = (x.swapaxes(1, 2).astype(jnp.float32) for x in (query, key, value))
    bias = bias if bias is None else bias.astype(jnp.float32)
    output = _attention(query * query.shape[-1] ** -0.5, key, value, mask, bias)
    return output.swapaxes(1, 2).astype(dtype)


def _attention_forward(
    query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None
) -> tuple[Array, tuple[Array | None, ...]]:
    scores = query @ key.mT if bias is None else query @ key.mT + bias
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)
    # The softmax's division moves to the output, which is smaller than the weights.
    exps = jnp.exp(scores - scores.max(-1, keepdims=True))
    inverse_sum = 1 / exps.sum(-1, keepdims=True)
    output = (exps @ value) * inverse_sum
    return output, (query, key, value, mask, bias, exps, inverse_sum, output)


@jax.custom_vjp
def _attention(
    query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None
) -> Array:
    return _attention_forward(query, key, value, mask, bias)[0]


def _summed_over_batch(x: Array) -> Array:
    """A product with ones. XLA's own sum over a short first axis can be ten times as slow."""
    return (jnp.ones((1, len(x)), x.dtype) @ x.reshape(len(x), -1)).reshape(1, *x.shape[1:])


def _attention_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array | None, ...]:
    query, key, value, mask, bias, exps, inverse_sum, output = saved
    grad = grad * inverse_sum
    score_grad = exps * (grad @ value.mT - (grad * output).sum(-1, keepdims=True))
    if mask is not None:
        score_grad = jnp.where(mask, score_grad, 0)
    key_grad = (optimization_barrier(query.mT) @ score_grad).mT
    value_grad, bias_grad = (optimization_barrier(grad.mT) @ exps).mT, None
    if bias is not None:
        bias_grad = _summed_over_batch(score_grad) if len(bias) == 1 else score_grad
    return score_grad @ key, key_grad, value_grad, None, bias_grad


_attention.defvjp(_attention_forward, _attention_backward)


# Convolutions and pooling as matrix products and slices, since XLA's own are slow in a loop.


TILE, WINDOW = 4, 6  # A 4x4 tile of outputs depends on a 6x6 window of inputs.


def patches(x: Array, size: tuple[int, ...]) -> Array:
    """[batch, rows, columns, channels] -> [batch, patch rows, patch columns, values in a patch]."""
    batch, rows, columns, channels = x.shape
    grid = (batch, rows // size[0], columns // size[1])
    x = x.reshape(batch, grid[1], size[0], grid[2], size[1] * channels)
    return x.swapaxes(2, 3).reshape(*grid, -1)


def windows(x: Array, size: tuple[int, ...]) -> Array:
    """Each pixel's channels become the whole window around it, which has odd sides."""
    _, rows, columns, _ = x.shape
    x = jnp.pad(x, ((0, 0), (size[0] // 2,) * 2, (size[1] // 2,) * 2, (0, 0)))
    shifts = [x[:, i : i + rows, j : j + columns] for i in range(size[0]) for j in range(size[1])]
    return jnp.concatenate(shifts, axis=-1)


def _evaluation(coefficients: int) -> np.ndarray:
    """Takes a polynomial to its values at six points, the last of which is infinity."""
    points = [0, 1, -1, 2, -0.5]  # Small and mutually reciprocal points round least.
    return np.vstack([np.vander(points, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _on_both_axes(matrix: np.ndarray, x: Array) -> Array:
    """Applies the matrix along each of the two leading axes of x, and merges them."""
    both = np.kron(matrix, matrix).astype(np.float32)

    @jax.custom_vjp
    def apply(x: Array) -> Array:
        return jnp.matmul(both, x)

    apply.defvjp(lambda x: (apply(x), None), lambda _, grad: (jnp.matmul(both.T, grad),))
    return apply(x.reshape(both.shape[1], -1))


def conv_3x3(x: Array, kernel: Array) -> Array:
    """A size-keeping convolution by Winograd's method (Lavin and Gray 2016, arXiv:1509.09308).

    Convolving is multiplying polynomials, and two polynomials multiply point by point. So a tile
    takes 36 products of channels in place of 16 x 9. It needs float32, and loses about one digit.
    """
    batch, rows, columns, inputs = x.shape
    down, across = -(-rows // TILE), -(-columns // TILE)
    x = jnp.pad(x, ((0, 0), (1, 1 + -rows % TILE), (1, 1 + -columns % TILE), (0, 0)))
    x = jnp.stack([x[:, i : i + down * TILE - 3 : TILE] for i in range(WINDOW)])
    x = jnp.stack([x[..., j : j + across * TILE - 3 : TILE, :] for j in range(WINDOW)], axis=1)

    x = _on_both_axes(np.linalg.inv(_evaluation(WINDOW)).T, x).reshape(WINDOW**2, -1, inputs)
    kernel = _on_both_axes(_evaluation(3), kernel).reshape(WINDOW**2, inputs, -1)
    tiles = _on_both_axes(_evaluation(TILE).T, matmul(x, kernel))

    tiles = tiles.reshape(TILE, TILE, batch, down, across, -1).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, down * TILE, across * TILE, -1)[:, :rows, :columns]


def max_pool(x: Array) -> Array:
    """2x2 max-pooling. A tie goes to the first, as in `nn.max_pool`."""
    batch, rows, columns, channels = x.shape
    x = x[:, : rows // 2 * 2, : columns // 2 * 2]
    x = x.reshape(batch, rows // 2, 2, columns // 2, 2, channels)
    x = jnp.where(x[..., 0, :] >= x[..., 1, :], x[..., 0, :], x[..., 1, :])
    return jnp.where(x[:, :, 0] >= x[:, :, 1], x[:, :, 0], x[:, :, 1])
