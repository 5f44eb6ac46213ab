"""Leaving out what is not read changes no value, whatever the operations are."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vit_jax.runtime.kernels.unread import without_unread

X = jnp.asarray(np.random.default_rng(0).normal(size=(4, 4, 4)), "float32")
OPERATIONS = [  # Each keeps the shape, so that they follow each other in any order.
    jnp.tanh,
    lambda x: x.transpose(1, 2, 0),
    lambda x: x - x.mean(1, keepdims=True),
    lambda x: jax.nn.softmax(x, axis=-1),
    lambda x: jnp.einsum("abc,adc->dab", x, X) / 4,
    lambda x: jnp.einsum("abc,dba->cd", x, x)[None].repeat(4, 0) / 16,
    lambda x: x.reshape(4, 2, 2, 4).swapaxes(1, 2).reshape(4, 4, 4),
    lambda x: jnp.tanh(x.reshape(16, 1, 4)).reshape(4, 4, 4),
    lambda x: jnp.concatenate([x[:, 2:], -x[:, :2]], axis=1),
    lambda x: jnp.concatenate([x[..., 1::2], x[..., ::2]], axis=2),
    lambda x: jnp.where(x > 0, x, x[:1] * jnp.arange(4.0)[None, :, None]),
    lambda x: x + x[:, 0][:, None],
    lambda x: jnp.cumsum(x, axis=1)[::-1],
    lambda x: x / (1 + x.var(axis=2, keepdims=True)),
]


@given(st.lists(st.sampled_from(OPERATIONS), max_size=5), st.tuples(*[st.integers(1, 4)] * 3))
def test_any_corner_of_any_chain(operations, corner):
    def compute():
        x = X
        for operation in operations:
            x = operation(x)
        return x[: corner[0], : corner[1], corner[2] - 1]

    actual, expected = jax.jit(lambda: (without_unread(compute), compute()))()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
