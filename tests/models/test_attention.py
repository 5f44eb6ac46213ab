import jax
import numpy as np
import pytest

from vit_jax.models import Attention
from vit_jax.models.attention import attention_weights

X = np.float32([[[1, 0, 1, 0], [0, 2, 0, 2], [1, 1, 1, 1]]])
KERNELS = {
    "query": [[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]],
    "key": [[0, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]],
    "value": [[0, 2, 0], [0, 3, 0], [1, 0, 3], [1, 1, 0]],
    "out": np.eye(3),
}


def worked_example(mask):
    params = {n: {"kernel": np.float32(k), "bias": np.zeros(3, "f")} for n, k in KERNELS.items()}
    x = jax.numpy.asarray(X)
    z, sown = Attention(3, 1).apply({"params": params}, x, x, mask, train=False, mutable=True)
    return z[0], sown["intermediates"]["attention"][0][0, 0]


def test_worked_example():
    z, weights = worked_example(None)
    expected = [[0.1361, 0.4319, 0.4319], [0.0009, 0.9088, 0.0903], [0.0074, 0.7547, 0.2378]]
    np.testing.assert_allclose(weights, expected, atol=5e-5)
    expected = [[1.8639, 6.3194, 1.7042], [1.9991, 7.8141, 0.2735], [1.9926, 7.4796, 0.7359]]
    np.testing.assert_allclose(z, expected, atol=5e-5)


def test_worked_example_with_a_causal_mask():
    z, _ = worked_example(jax.numpy.tri(3, dtype=bool)[None, None])
    expected = [[1, 2, 3], [1.9990, 7.9941, 0.0029], [1.9926, 7.4796, 0.7359]]
    np.testing.assert_allclose(z, expected, atol=5e-5)


def test_a_row_with_every_key_masked_is_finite():
    x = jax.numpy.ones((1, 2, 1, 4))
    weights = attention_weights(x, x, jax.numpy.zeros((1, 1, 2, 2), bool))
    np.testing.assert_allclose(weights, 0.5)


def test_shapes_in_signatures_are_checked():
    with pytest.raises(TypeError):
        attention_weights(jax.numpy.ones((1, 2, 1, 4)), jax.numpy.ones((1, 2, 4)))
