import flax.linen as nn
import numpy as np
import pytest

import vit_jax
from tests.support import ROOT

IMAGES = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype="B")


@pytest.fixture
def model():
    return vit_jax.load(ROOT / "tests/fixtures/format_1/export")


def test_activations_are_what_flax_captures(model):
    found = model.activations(IMAGES)
    pixels = np.stack([vit_jax.inference.inputs.fitted(x, model.preprocessing) for x in IMAGES])
    outputs, sown = model.module.apply(
        model.variables,
        model.preprocessing.normalize(pixels),
        train=False,
        capture_intermediates=True,
    )
    block = sown["intermediates"]["block_0"]
    np.testing.assert_allclose(found["outputs"], outputs, atol=1e-5)
    np.testing.assert_allclose(found["block_0/mlp"], block["mlp"]["__call__"][0], atol=1e-5)
    np.testing.assert_allclose(
        found["block_0/attn/attention"], block["attn"]["attention"][0], atol=1e-5
    )

    swapped = model.activations(IMAGES, "outputs", replace={"block_0": found["block_0"][::-1]})
    np.testing.assert_allclose(swapped["outputs"], outputs[::-1], atol=1e-5)


def test_a_head_that_is_off_is_one_whose_output_weights_are_zero(model):
    before = model.embed(IMAGES)
    with model.without_heads({"block_0/attn": [1]}):
        without = model.embed(IMAGES)
        heads = model.activations(IMAGES, "block_0/attn/heads")["block_0/attn/heads"]
    assert (heads[:, :, 0].any(), heads[:, :, 1].any()) == (True, False)
    assert np.abs(without - before).max() > 1e-3
    np.testing.assert_array_equal(model.embed(IMAGES), before)

    name, size = "params/block_0/attn/out/kernel", heads.shape[-1]
    with pytest.raises(ValueError, match="read-only"):
        model.weights[name][size : 2 * size] = 0
    model.weights[name] = model.weights[name].copy()
    model.weights[name][size : 2 * size] = 0
    np.testing.assert_allclose(model.embed(IMAGES), without, atol=1e-5)


def test_an_interceptor_counts_while_it_is_active_and_no_longer(model):
    def silent_head(method, args, kwargs, context):
        output = method(*args, **kwargs)
        return output * 0 if context.module.path == ("head",) else output

    with nn.intercept_methods(silent_head):
        assert np.ptp(model.predict(IMAGES[0]).probabilities) == 0
    assert np.ptp(model.predict(IMAGES[0]).probabilities) > 0


def test_wrong_names_and_shapes_are_refused(model):
    with pytest.raises(vit_jax.InputError, match=r"(?s)no activation 'block0/mlp'.*block_0/mlp"):
        model.activations(IMAGES, "block0/mlp")
    with pytest.raises(vit_jax.InputError, match="can only be read"):
        model.replacing({"block_0/attn/attention": 0})
    with pytest.raises(vit_jax.InputError, match="has the heads 0 to"):
        model.without_heads({"block_0/attn": [99]})
    each = np.zeros((3, len(model.class_names)))
    with (
        pytest.raises(vit_jax.InputError, match="One image's head"),
        model.replacing({"head": each}),
    ):
        model.predict(IMAGES)
