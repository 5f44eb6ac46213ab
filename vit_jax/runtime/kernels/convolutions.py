"""Convolutions and pooling as matrix products and slices. XLA's own are slow in a loop on a CPU."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.models.stems import ConvLayer
from vit_jax.runtime.kernels.cpu import matmul
from vit_jax.runtime.kernels.table import fast_affine, with_bias

TILE = 4  # A 4x4 tile of outputs
WINDOW = 6  # depends on a 6x6 window of inputs.


def same_size(x: Array, kernel: Array, bias: Array | None) -> Array:
    """A convolution with odd sides, a stride of 1, and padding that keeps the image's size."""
    size = kernel.shape[:2]
    if size != (3, 3) or x.dtype != jnp.float32:
        return fast_affine(windows(x, size), kernel, bias)
    rows = conv_3x3(x, kernel).reshape(-1, kernel.shape[-1])
    return with_bias(rows, bias, x.shape)


def windows(x: Array, size: tuple[int, ...]) -> Array:
    """Each pixel's channels become the whole window around it, which has odd sides."""
    _, rows, columns, _ = x.shape
    x = jnp.pad(x, ((0, 0), (size[0] // 2,) * 2, (size[1] // 2,) * 2, (0, 0)))
    shifts = [x[:, i : i + rows, j : j + columns] for i in range(size[0]) for j in range(size[1])]
    return jnp.concatenate(shifts, axis=-1)


def _evaluation(coefficients: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at six points, the last being infinity."""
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


@jax.jit
def conv_3x3(x: Array, kernel: Array) -> Array:
    """A size-keeping convolution by Winograd's method (Lavin and Gray 2016, arXiv:1509.09308).

    Convolving is multiplying polynomials, and two polynomials multiply point by point. So a tile
    takes 36 products of channels in place of 16 x 9. The method needs float32, and loses a digit.
    """
    batch, rows, columns, inputs = x.shape
    down = math.ceil(rows / TILE)
    across = math.ceil(columns / TILE)
    x = jnp.pad(x, ((0, 0), (1, 1 + -rows % TILE), (1, 1 + -columns % TILE), (0, 0)))
    x = jnp.stack([x[:, i : i + down * TILE - 3 : TILE] for i in range(WINDOW)])
    x = jnp.stack([x[..., j : j + across * TILE - 3 : TILE, :] for j in range(WINDOW)], axis=1)

    x = _on_both_axes(np.linalg.inv(_evaluation(WINDOW)).T, x).reshape(WINDOW**2, -1, inputs)
    kernel = _on_both_axes(_evaluation(3), kernel).reshape(WINDOW**2, inputs, -1)
    tiles = _on_both_axes(_evaluation(TILE).T, matmul(x, kernel))

    tiles = tiles.reshape(TILE, TILE, batch, down, across, -1).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, down * TILE, across * TILE, -1)[:, :rows, :columns]


def is_stem_layer(layer: nn.Module, **_: Any) -> bool:
    return isinstance(layer, ConvLayer)


@jax.jit
def max_pool(x: Array) -> Array:
    """2x2 max-pooling. A tie goes to the first, as in `nn.max_pool`."""
    batch, rows, columns, channels = x.shape
    x = x[:, : rows // 2 * 2, : columns // 2 * 2]
    x = x.reshape(batch, rows // 2, 2, columns // 2, 2, channels)
    x = jnp.where(x[..., 0, :] >= x[..., 1, :], x[..., 0, :], x[..., 1, :])
    return jnp.where(x[:, :, 0] >= x[:, :, 1], x[:, :, 0], x[:, :, 1])
