"""Every kernel gives the plain model's logits and gradients."""

import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_close, random_variables
from vit_jax.models import Attention, ModernViT, ResNet, ViT
from vit_jax.models.stems import ConvStem
from vit_jax.runtime.kernels import LayerOptions, convolutions, formulas, fusion
from vit_jax.runtime.kernels import cpu as kernels
from vit_jax.runtime.kernels.gpu import fused_attention
from vit_jax.runtime.kernels.table import KERNELS, fast_affine, platform_of
from vit_jax.runtime.kernels.unread import without_unread

IMAGES = jnp.asarray(np.random.default_rng(0).normal(size=(3, 16, 24, 3)), "float32")
VIT = ViT(5, patch_size=4, width=16, depth=2, num_heads=2)


class Unusual(nn.Module):
    """Layers that the kernels must handle rightly, or leave alone."""

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Conv(4, (5, 3))(x)
        x = nn.Conv(4, (3, 3), strides=2)(x)
        x = nn.Conv(4, (3, 3), kernel_dilation=2)(x)
        x = nn.Conv(4, (2, 2))(x)
        x = nn.Conv(4, (3, 3), feature_group_count=2, padding="CIRCULAR")(x)
        x = nn.LayerNorm(reduction_axes=(1, 2, 3))(nn.Conv(4, (1, 1), use_bias=False)(x))
        return nn.Dense(5, use_bias=False)(nn.LayerNorm(use_bias=False)(x).mean((1, 2)))


def logits_and_gradients(module, variables, options, dtype="float32"):
    def loss(params):
        params, images = jax.tree.map(lambda x: x.astype(dtype), (params, IMAGES))

        def forward():
            return module.apply(
                variables | {"params": params},
                images,
                train=True,
                rngs={"dropout": jax.random.key(1)},
                mutable="batch_stats",
            )[0]

        with options.applied():
            logits = without_unread(forward) if options.kernels_for else forward()
        return jnp.sin(logits.astype("float32")).sum(), logits.astype("float32")

    return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])


@pytest.mark.parametrize(
    ("module", "used"),
    [
        (VIT, "matmul patches standardize gelu attention"),
        (VIT.clone(dropout=0.2, drop_path=0.3), "matmul patches standardize gelu"),
        (VIT.clone(distill_token=True, layer_scale=True, drop_path=0.3), "attention"),
        (ResNet(5, ConvStem((4, 6), (1, 0), whiten_stride=1)), "conv_3x3 max_pool"),
        (ModernViT(5, 8, 16, 1, 2, positions="relative", qk_norm=True, registers=1), "attention"),
        (ModernViT(5, 8, 16, 1, 2, positions="relative", patch_dropout=0.4), "attention"),
        (Unusual(), "windows standardize"),
    ],
    ids=[
        "vit",
        "dropout",
        "two tokens",
        "resnet",
        "relative",
        "dropped patches",
        "unusual",
    ],
)
def test_cpu_forms_match_the_plain_model(module, used, monkeypatch):
    assert_kernels_match(module, used, monkeypatch)


def assert_kernels_match(module, used, monkeypatch):
    """Checks that the CPU kernels named in `used` run, and change no logit or gradient."""
    jax.clear_caches()  # A kernel that was traced before would not be called again.
    files = (kernels, convolutions, fusion)
    homes = {name: next(x for x in files if hasattr(x, name)) for name in used.split()}
    spies = {name: mock.Mock(wraps=getattr(home, name)) for name, home in homes.items()}
    variables = random_variables(module, IMAGES, train=False)
    expected = logits_and_gradients(module, variables, LayerOptions())
    for name, spy in spies.items():
        monkeypatch.setattr(homes[name], name, spy)
    assert_close(logits_and_gradients(module, variables, LayerOptions("cpu")), expected, 5e-5)
    assert all(spy.called for spy in spies.values())


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (9, 5)])
def test_winograd_matches_the_sum_that_defines_a_convolution(size):
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=(2, *size, 3)), random.normal(size=(3, 3, 3, 4))
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    actual = jax.jit(convolutions.conv_3x3)(x.astype("float32"), kernel.astype("float32"))
    np.testing.assert_allclose(actual, np.einsum("brcfij,ijfo->brco", windows, kernel), atol=5e-5)


def test_masked_cpu_attention_matches():
    x = IMAGES.reshape(3, 12, -1)[..., :8]
    mask = jnp.asarray(np.tri(12, dtype=bool) & np.array([1, 1, 0], bool)[:, None, None, None])
    layer = Attention(8, 2)
    variables = random_variables(layer, x, x, train=False)

    def gradients(options):
        def loss(variables, x):
            with options.applied():
                return jnp.sin(layer.apply(variables, x, x, mask, train=True)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(variables, x)

    assert_close(gradients(LayerOptions("cpu")), gradients(LayerOptions()), 5e-5)


@pytest.mark.slow
def test_remat_changes_nothing_but_what_is_stored():
    module = VIT.clone(dropout=0.2)
    variables = random_variables(module, IMAGES, train=False)
    expected = logits_and_gradients(module, variables, LayerOptions())
    assert_close(logits_and_gradients(module, variables, LayerOptions("cpu", True)), expected, 5e-5)

    def stored(options):
        with options.applied():
            apply = functools.partial(VIT.apply, train=True)
            pullback = jax.eval_shape(lambda v: jax.vjp(apply, v, IMAGES)[1], variables)
        return sum(x.size for x in jax.tree.leaves(pullback))

    assert stored(LayerOptions(remat=True)) < stored(LayerOptions()) / 2


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_bfloat16_and_fused_attention_stay_near_float32(platform, monkeypatch):
    fused = real = jax.nn.dot_product_attention
    if jax.default_backend() != "gpu":  # Then XLA stands in for cuDNN, behind the same call.

        def fused(*inputs, implementation, **lengths):
            return real(*inputs, **lengths)

    jax.clear_caches()
    monkeypatch.setattr(jax.nn, "dot_product_attention", spy := mock.Mock(wraps=fused))
    variables = random_variables(VIT, IMAGES, train=False)
    expected = logits_and_gradients(VIT, variables, LayerOptions())
    actual = logits_and_gradients(VIT, variables, LayerOptions(platform), "bfloat16")
    assert spy.called == (platform == "gpu")
    flat = [
        np.concatenate([x.ravel() for x in jax.tree.leaves(jax.device_get(t))])
        for t in (actual, expected)
    ]
    assert 1e-4 < np.linalg.norm(flat[0] - flat[1]) / np.linalg.norm(flat[1]) < 0.05


def test_padding_an_odd_length_for_cudnn_changes_nothing(monkeypatch):
    real, inputs = jax.nn.dot_product_attention, IMAGES.reshape(3, 2, -1, 3, 8)[:, :, :3]
    jax.clear_caches()
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation, **o: real(*x, **o)
    )
    inputs = inputs.astype("bfloat16")
    actual, expected = (f(*inputs, None) for f in (fused_attention, jax.jit(formulas.attention)))
    assert_close(np.float32(actual), np.float32(expected), 0.03)


@pytest.mark.parametrize(
    ("capability", "fused"),
    [("7.0", False), ("7.5", False), ("gfx90a", False), ("8.0", True), ("12.0", True)],
)
def test_only_gpus_that_can_get_cudnn_attention(capability, fused):
    device = mock.Mock(platform="gpu", compute_capability=capability)
    assert (platform_of([device]) in KERNELS) == fused


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_attention_maps_exist_under_the_fast_forms(platform):
    variables = jax.tree.map(jnp.bfloat16, random_variables(VIT, IMAGES, train=False))
    apply = functools.partial(VIT.apply, train=False, mutable=True)
    with LayerOptions(platform).applied():
        sown = jax.jit(apply)(variables, IMAGES.astype("bfloat16"))[1]["intermediates"]
    for block in ("block_0", "block_1"):
        (weights,) = sown[block]["attn"]["attention"]
        assert weights.shape == (3, 2, 25, 25)
        np.testing.assert_allclose(np.sum(np.array(weights), -1), 1, atol=1e-5)


def test_a_long_sequence_gets_the_same_product_and_gradient():
    x, kernel = (
        np.random.default_rng(0).normal(size=s).astype("f") for s in [(1, 2048, 4), (4, 3)]
    )
    value, grad = jax.value_and_grad(lambda x: fast_affine(x, kernel).sum())(x)
    assert value == pytest.approx((x @ kernel).sum(), rel=1e-3)
    np.testing.assert_allclose(grad[0, -1], kernel.sum(-1), rtol=1e-5)
