"""`imagenet_vit_s16` against the figures of big_vision's `configs/vit_s16_i1k.py`."""

import jax
import numpy as np
import optax
import pytest
from PIL import Image, ImageEnhance, ImageOps

import vit_jax
from tests.support import assert_close, scene
from vit_jax.config.architecture import build_image_model
from vit_jax.data.randaugment import original_operations
from vit_jax.training.build import prepare
from vit_jax.training.optimizer import build_optimizer

STEPS_PER_EPOCH = 1239  # Of 99% of 1,281,167 images, in batches of 1,024.


@pytest.fixture
def config():
    return vit_jax.load_config("imagenet_vit_s16")


def test_the_schedule_is_10000_steps_of_warm_up_and_then_a_cosine(config):
    total, optimizer = 90 * STEPS_PER_EPOCH, build_optimizer(config, STEPS_PER_EPOCH)
    published = optax.warmup_cosine_decay_schedule(0, 1e-3, 10_000, total)
    for step in (0, 5_000, 10_000, 60_000, total - 1):
        assert optimizer.learning_rate(step) == pytest.approx(float(published(step)), abs=2e-7)


def test_kernels_alone_decay_by_1e_4_at_the_peak(config):
    config.optimizer.warmup_steps, config.optimizer.warmup_epochs = 0, 0.0
    optimizer = build_optimizer(config, STEPS_PER_EPOCH).transformation()
    params = {"params/a/kernel": np.ones((2, 2), "f"), "params/a/bias": np.ones(2, "f")}
    state = optimizer.init(params)
    updates, _ = optimizer.update(optax.tree.zeros_like(params), state, params)
    np.testing.assert_allclose(updates["params/a/kernel"], -1e-4, rtol=1e-5)
    assert not updates["params/a/bias"].any()
    assert optax.tree.get(state, "mu")["params/a/kernel"].dtype == "bfloat16"


def test_the_model_has_its_size_and_its_initial_values(config, colours):
    images = jax.ShapeDtypeStruct((1, 224, 224, 3), "float32")
    module = build_image_model(config, 1000)
    shapes = jax.eval_shape(lambda x: module.init(jax.random.key(0), x, train=False), images)
    block = 4 * (384 * 384 + 384) + 2 * 384 * 1536 + 1536 + 384 + 4 * 384
    rest = (768 * 384 + 384) + 2 * 384 + (384 * 384 + 384) + (384 * 1000 + 1000)
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == 12 * block + rest

    config.data.source, config.data.image_size, config.model.depth = str(colours), 32, 1
    experiment = prepare(config)
    weights = experiment.step.initial_state().weights()
    assert experiment.data.preprocessing.mean == experiment.data.preprocessing.std == (0.5,) * 3
    assert not weights["params/head/kernel"].any()
    for name in ("attn/query", "attn/out", "mlp/expand", "mlp/project"):
        kernel = weights[f"params/block_0/{name}/kernel"]
        bound = (6 / sum(kernel.shape)) ** 0.5
        assert_close([abs(kernel).max() / bound, kernel.std() * 3**0.5 / bound], [1, 1], 0.01)
    assert_close(weights["params/patches/kernel"].std() * 768**0.5, 1, 0.01)  # LeCun's normal.


def test_randaugment_at_magnitude_10_has_the_papers_strengths():
    image = scene(0, 32)
    enhancers = (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast)
    expected = [each(image).enhance(1.9) for each in (*enhancers, ImageEnhance.Sharpness)]
    expected += [ImageOps.posterize(image, 4), ImageOps.solarize(image, 256)]
    expected += [ImageOps.autocontrast(image), ImageOps.equalize(image), ImageOps.invert(image)]
    expected += [Image.eval(image, lambda x: x + 110 * (x < 128))]
    *operations, cutout = original_operations(10)
    pixels, middle = jax.numpy.asarray(image, "float32"), np.full(2, 0.5)
    for operation, wanted in zip(operations, expected, strict=True):
        assert np.abs(operation(pixels, middle) - np.asarray(wanted)).max() <= 2
    assert (cutout(np.zeros((224, 224, 3), "f"), middle) == 128).sum() == 80 * 80 * 3
