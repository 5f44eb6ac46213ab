"""Exact attention in linear memory (Rabe and Staats 2021; Dao et al. 2022, FlashAttention).

The matrix of scores is never whole. A block of queries meets one block of keys at a time, and keeps
a running softmax: the largest score so far, and the sums of the weights and of the weighted values
relative to that. Each block stays in a core's cache, which is what makes this fast. The backward
pass computes the blocks again, from each query's largest score and sum.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from vit_jax.runtime.kernels.cpu import FEW_TOKENS

MAX_QUERIES = 352  # In a block.
MAX_KEYS = 352
MANY_SCORES = 2**20  # More than fit in a core's cache.


def is_faster(query: Array, key: Array) -> bool:
    batch, queries, heads, _ = query.shape
    keys = key.shape[1]
    return min(queries, keys) >= FEW_TOKENS and batch * heads * queries * keys > MANY_SCORES


class _Extras(NamedTuple):
    """What changes the scores. An axis of `mask` or `bias` may have a length of 1."""

    mask: Array | None  # [batch, heads, query blocks, key blocks, queries, keys]
    bias: Array | None
    is_key: Array  # [key blocks, 1, keys]: 0 for the copies that fill the last block.


def attention(
    query: Array, key: Array, value: Array, mask: Array | None, bias: Array | None = None
) -> Array:
    """`Attention.attend` without dropout."""
    batch, queries, heads, head_dim = query.shape
    keys = key.shape[1]
    rows = _block_size(queries, MAX_QUERIES, 8)
    columns = _block_size(keys, MAX_KEYS, 16)

    def of_heads(x: Array, size: int) -> Array:  # -> [batch, heads, blocks, size, head_dim]
        return _cut(x.swapaxes(1, 2).astype(jnp.float32), 2, size)

    def of_pairs(x: Array) -> Array:
        x = _cut(x, 3, columns if x.shape[3] > 1 else 1)
        return _cut(x, 2, rows if x.shape[2] > 1 else 1).swapaxes(3, 4)

    extras = _Extras(
        None if mask is None else of_pairs(mask),
        None if bias is None else of_pairs(bias.astype(jnp.float32)),
        (_cut(jnp.arange(keys + -keys % columns), 0, columns) < keys).astype(jnp.float32)[:, None],
    )
    query = of_heads(query, rows) * head_dim**-0.5
    output = _attention(query, of_heads(key, columns), of_heads(value, columns), extras)
    output = output.reshape(batch, heads, -1, value.shape[-1])[:, :, :queries]
    return output.swapaxes(1, 2).astype(value.dtype)


def _block_size(length: int, most: int, unit: int) -> int:
    """Returns the size of equal blocks, which need the least padding, in whole `unit`s."""
    count = -(-length // most)
    return -(-length // (count * unit)) * unit


def _cut(x: Array, axis: int, size: int) -> Array:
    """Splits an axis into [blocks, size]. Copies of its end fill it, and change no maximum."""
    x = jnp.pad(
        x, [(0, -n % size if each == axis else 0) for each, n in enumerate(x.shape)], "edge"
    )
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def _for_each_head(function: Any, *arrays: Array) -> Any:
    """Calls `function((example, head), *arrays)` in turn, so that every product is of matrices."""
    batch, heads = arrays[0].shape[:2]
    flat = [jax.lax.collapse(x, 0, 2) for x in arrays]

    def of(number: Array) -> Any:
        return function(divmod(number, heads), *(x[number] for x in flat))

    def put(number: Array, found: Any) -> Any:
        update = functools.partial(jax.lax.dynamic_update_index_in_dim, index=number, axis=0)
        return jax.tree.map(update, found, of(number))

    # The buffers may start with any value but a constant: XLA would then allocate those of every
    # layer at the start of the program.
    blank = flat[0].ravel()[0]
    shapes = jax.eval_shape(of, jnp.int32(0))
    start = jax.tree.map(lambda x: jnp.full((batch * heads, *x.shape), blank), shapes)
    found = jax.lax.fori_loop(0, batch * heads, put, start)
    return jax.tree.map(lambda x: x.reshape(batch, heads, *x.shape[1:]), found)


def _scores(
    query: Array, key_t: Array, extras: _Extras, place: tuple[Any, ...]
) -> tuple[Array, Any]:
    """Returns the scores and mask of the block at (example, head, query block, key block)."""

    def block(x: Array) -> Array:
        return x[tuple(at if n > 1 else 0 for at, n in zip(place, x.shape[:4], strict=True))]

    scores = query @ key_t if extras.bias is None else query @ key_t + block(extras.bias)
    mask = None if extras.mask is None else block(extras.mask)
    return scores if mask is None else jnp.where(mask, scores, -1e30), mask


def _forward(query: Array, key: Array, value: Array, extras: _Extras) -> tuple[Array, Any]:
    def of_head(head: tuple[Array, Array], query: Array, key_t: Array, value: Array) -> Any:
        def of_queries(each: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            row, query = each

            def add_keys(so_far: tuple[Array, ...], keys: tuple[Array, ...]) -> tuple[Any, None]:
                largest, total, output = so_far
                column, key_t, value = keys
                scores, _ = _scores(query, key_t, extras, (*head, row, column))
                new = jnp.maximum(largest, scores.max(-1, keepdims=True))
                exps = jnp.exp(scores - new) * extras.is_key[column]
                shrink = jnp.exp(largest - new)
                total = total * shrink + exps.sum(-1, keepdims=True)
                return (new, total, output * shrink + exps @ value), None

            zeros = jnp.zeros((len(query), 1), jnp.float32)
            start = zeros - jnp.inf, zeros, jnp.zeros((len(query), value.shape[-1]), jnp.float32)
            keys = jnp.arange(len(value)), key_t, value
            (largest, total, output), _ = jax.lax.scan(add_keys, start, keys)
            return output / total, largest, total

        return jax.lax.map(of_queries, (jnp.arange(len(query)), query))

    output, largest, total = _for_each_head(of_head, query, key.mT, value)
    return output, (query, key, value, extras, output, largest, total)


@jax.custom_vjp
def _attention(query: Array, key: Array, value: Array, extras: _Extras) -> Array:
    return _forward(query, key, value, extras)[0]


def _backward(saved: Any, grad: Array) -> tuple[Any, ...]:
    """As `cpu._attention_backward`, block by block. No product has a transposed left side."""
    query, key, value, extras, output, largest, total = saved
    grad = grad / total
    along_output = (grad * output).sum(-1, keepdims=True)

    def of_head(head: tuple[Array, Array], key: Array, value: Array, *rows: Array) -> Any:
        keys = jnp.arange(len(key)), key, *optimization_barrier((key.mT, value.mT))

        def add_queries(sums: tuple[Array, Array], each: tuple[Array, ...]) -> Any:
            row, query, grad, largest, along_output = each
            query_t, grad_t = optimization_barrier((query.T, grad.T))

            def add_keys(query_grad: Array, keys: tuple[Array, ...]) -> Any:
                column, key, key_t, value_t = keys
                scores, mask = _scores(query, key_t, extras, (*head, row, column))
                exps = jnp.exp(scores - largest) * extras.is_key[column]
                score_grad = exps * (grad @ value_t - along_output)
                score_grad = score_grad if mask is None else jnp.where(mask, score_grad, 0)
                bias_grad = None if extras.bias is None else score_grad
                return query_grad + score_grad @ key, (
                    query_t @ score_grad,
                    grad_t @ exps,
                    bias_grad,
                )

            query_grad, (*more, bias_grad) = jax.lax.scan(add_keys, jnp.zeros_like(query), keys)
            return (sums[0] + more[0], sums[1] + more[1]), (query_grad, bias_grad)

        zeros = jnp.zeros_like(key.mT), jnp.zeros_like(value.mT)
        return jax.lax.scan(add_queries, zeros, (jnp.arange(len(rows[0])), *rows))

    (key_grad, value_grad), (query_grad, bias_grad) = _for_each_head(
        of_head, key, value, query, grad, largest, along_output
    )
    if extras.bias is not None:
        shared = [axis for axis, n in enumerate(extras.bias.shape) if n == 1]
        bias_grad = bias_grad.sum(shared, keepdims=True)
    return query_grad, key_grad.mT, value_grad.mT, _Extras(None, bias_grad, None)  # type: ignore[arg-type]


_attention.defvjp(_forward, _backward)
