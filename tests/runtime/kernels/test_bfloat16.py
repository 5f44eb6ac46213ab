import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import random_variables
from vit_jax.models import ViT
from vit_jax.runtime import precision
from vit_jax.runtime.kernels import LayerOptions, bfloat16
from vit_jax.runtime.kernels.unread import without_unread

RANDOM = np.random.default_rng(0)


def test_a_product_rounds_its_operands_and_nothing_else():
    a = RANDOM.normal(size=(3, 20, 70)).astype(np.float32)
    b = RANDOM.normal(size=(3, 9, 70)).astype(np.float32)
    rounded_a, rounded_b = (x.astype(jnp.bfloat16).astype(np.float64) for x in (a, b))
    found = jax.jit(lambda a, b: bfloat16.product(a, b.mT).mT)(a, b)
    np.testing.assert_allclose(found, (rounded_a @ rounded_b.mT).mT, atol=2e-5)
    found = jax.jit(lambda a, b: bfloat16.product(a, b, transpose_b=True))(a, b)
    np.testing.assert_allclose(found, rounded_a @ rounded_b.mT, atol=2e-5)


def test_rounding_gives_the_nearest_number_and_breaks_ties_to_even():
    upper_halves = np.arange(2**16, dtype=np.uint32) << 16
    lower_halves = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    numbers = (upper_halves[:, None] | lower_halves).view(np.float32)
    numbers = np.append(numbers[~np.isnan(numbers)], np.float32([np.nan, -np.nan]))
    found = np.asarray(jax.jit(bfloat16.to_bfloat16)(numbers))
    expected = numbers.astype(jnp.bfloat16)  # This is NumPy's conversion, and not XLA's.
    np.testing.assert_array_equal(found.view(np.uint16), expected.view(np.uint16))


def test_a_gradient_of_a_gradient_passes_through_the_rounding():
    x = jnp.float32(RANDOM.normal(size=(8, 16)))
    kernel = jnp.float32(RANDOM.normal(size=(16, 8)) / 4)

    def penalty_gradient(affine):
        def penalty(kernel):
            return jnp.square(jax.grad(lambda x: jnp.tanh(affine(x, kernel)).sum())(x)).sum()

        return jax.jit(jax.grad(penalty))(kernel)

    exact = penalty_gradient(jnp.matmul)
    found = penalty_gradient(bfloat16.bfloat16_affine)
    assert np.linalg.norm(found - exact) < 0.03 * np.linalg.norm(exact)


def gradient_errors(model, images):
    """Returns how far each weight's gradient is from the reference implementation's."""
    variables = random_variables(model, images, train=False)

    def gradient(layers):
        def loss(variables):
            logits = without_unread(lambda: model.apply(variables, images, train=True))
            return jax.nn.logsumexp(logits, axis=-1).sum()

        with layers.applied():
            return jax.tree.leaves(jax.jit(jax.grad(loss))(variables))

    exact = gradient(LayerOptions())
    rounded = gradient(bfloat16.with_bfloat16(LayerOptions("cpu")))
    largest = max(map(np.linalg.norm, exact))
    return [np.linalg.norm(a - b) / largest for a, b in zip(exact, rounded, strict=True)]


def test_the_gradient_is_near_the_reference_implementations():
    images = jnp.float32(RANDOM.normal(size=(2, 8, 8, 3)))
    assert 1e-4 < max(gradient_errors(ViT(3, 2, 32, 1, 2, lora_rank=8), images)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "side", "width", "heads", "rank"),
    [(1, 2, 8, 1, 1), (1, 8, 16, 1, 0), (3, 4, 6, 3, 2), (2, 14, 64, 4, 16), (1, 24, 24, 2, 3)],
)
def test_xla_can_run_the_products_of_any_shape(batch, side, width, heads, rank):
    """XLA has no general kernel for bfloat16, and raises if it misjudges a product's shape."""
    images = jnp.float32(RANDOM.normal(size=(batch, side, side, 3)))
    assert max(gradient_errors(ViT(3, 2, width, 2, heads, lora_rank=rank), images)) < 0.05


@pytest.mark.parametrize(("platform", "activations"), [("cpu", "float32"), ("gpu", "bfloat16")])
def test_only_an_accelerator_keeps_activations_in_bfloat16(platform, activations):
    found, layers = precision.for_training("bfloat16", LayerOptions(platform))
    assert found == activations
    assert bool(layers.first_kernels) == (platform == "cpu")
