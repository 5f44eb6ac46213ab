"""Attention in linear memory, against the model's own equation."""

import jax
import numpy as np
import pytest

from tests.support import assert_close, random_variables
from vit_jax.models import Attention, attention
from vit_jax.runtime import jaxprs
from vit_jax.runtime.kernels import LayerOptions, blockwise


@pytest.mark.parametrize(
    ("queries", "keys", "mask_shape", "bias_shape"),
    [
        (37, 50, None, None),
        (16, 32, (2, 1, 1, 32), None),
        (21, 21, (1, 1, 21, 21), (1, 3, 21, 21)),
        (1, 70, None, (2, 3, 1, 70)),
    ],
)
def test_values_and_gradients(queries, keys, mask_shape, bias_shape, monkeypatch):
    monkeypatch.setattr(blockwise, "MAX_QUERIES", 16)
    monkeypatch.setattr(blockwise, "MAX_KEYS", 16)
    random = np.random.default_rng(0)
    query, key, value = (
        random.normal(size=(2, n, 3, 4)).astype("f") for n in (queries, keys, keys)
    )
    query[0] *= 100  # Scores whose exponentials would overflow.
    bias = bias_shape and random.normal(size=bias_shape).astype("f")
    if (mask := mask_shape and random.random(mask_shape) < 0.5) is not None:
        mask[0, 0, 0] = False  # A query that may see nothing.

    def reference(query, key, value, mask, bias):
        mask = mask if mask is None else jax.numpy.asarray(mask)
        weights = attention.attention_weights(query, key, mask, bias)
        return jax.numpy.einsum("bhqk,bkhd->bqhd", weights, value)

    def with_gradients(form):
        output, pull = jax.vjp(lambda q, k, v, b: form(q, k, v, mask, b), query, key, value, bias)
        return output, pull(jax.numpy.cos(output))

    found, expected = (
        jax.jit(with_gradients, static_argnums=0)(x) for x in (blockwise.attention, reference)
    )
    assert_close(found, expected, 1e-3)


def largest_array(tokens):
    layer, x = Attention(8, 2), jax.ShapeDtypeStruct((1, tokens, 8), "float32")
    variables = random_variables(layer, x, x, train=False)
    with LayerOptions("cpu").applied():
        traced = jax.make_jaxpr(jax.grad(lambda x: layer.apply(variables, x, x, train=True).sum()))(
            x
        )
    return max(var.aval.size for each in jaxprs.equations(traced) for var in each.outvars)


def test_a_long_sequence_gets_the_kernel_until_the_model_is_edited(monkeypatch):
    assert largest_array(20_000) < 10 * 20_000
    real = attention.attention_weights
    monkeypatch.setattr(attention, "attention_weights", lambda *inputs: real(*inputs) ** 2)
    assert largest_array(20_000) == 2 * 20_000**2
