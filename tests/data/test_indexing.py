"""RandAugment on a TPU follows no index for each pixel, and gives the images that a CPU gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.data.test_augment import photo
from vit_jax.data import randaugment

PIXELS = np.float32(photo(32)[:, :24])
MASK = np.random.default_rng(0).integers(300, size=(32, 24, 1), dtype=np.int32)
LEVELS = np.float32([0.9, -0.5, 0.3, 0.4, -0.2])


def as_on_a_tpu(monkeypatch, function, *inputs):
    with monkeypatch.context() as patched:
        patched.setattr(jax.lax, "platform_dependent", lambda tpu, default: tpu())
        return jax.jit(functools.partial(function))(*inputs)  # A new function is traced anew.


@pytest.mark.parametrize(
    ("function", "image", "tolerance"),
    [
        (randaugment.equalize, PIXELS, 0),
        (randaugment.warp, PIXELS, 1e-3),
        (randaugment.warp, MASK, 0),
    ],
    ids=["equalize", "an image's warp", "a mask's warp"],
)
def test_the_forms_for_a_tpu_give_the_same_images(function, image, tolerance, monkeypatch):
    expected = jax.jit(function)(image, LEVELS)
    actual = as_on_a_tpu(monkeypatch, function, image, LEVELS)
    assert actual.dtype == expected.dtype
    assert np.abs(expected - image).mean() > 5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("function", [randaugment.equalize, randaugment.warp])
@pytest.mark.parametrize(("platform", "follows_indices"), [("tpu", False), ("cuda", True)])
def test_only_a_tpu_is_spared_gathers_and_scatters(function, platform, follows_indices):
    batch = jnp.zeros((2, *PIXELS.shape))
    traced = jax.jit(jax.vmap(function)).trace(batch, jnp.zeros((2, 5)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.gather" in text or "stablehlo.scatter" in text) == follows_indices
