"""What runs on an NVIDIA GPU, as far as lowering for one can show it."""

import os
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from tests.inference.test_precision import PIXELS, VIT, model_of
from vit_jax.cli.train import parse
from vit_jax.inference.image_runner import pick_outputs
from vit_jax.runtime import placement, precision
from vit_jax.runtime.kernels.gpu import fused_attention


@pytest.fixture
def with_cudnn(monkeypatch):
    """Lets JAX lower cuDNN's attention, and makes every device count as a recent GPU."""
    if jax.default_backend() != "gpu":
        stand_in = types.SimpleNamespace(cudnn_get_version=lambda: 91200)
        monkeypatch.setattr(cudnn, "cuda_versions", stand_in)
    monkeypatch.setattr(placement, "platform_of", lambda devices: "gpu")
    yield
    jax.clear_caches()  # Other tests put something else in cuDNN's place.


def cudnn_calls(jitted, *inputs):
    text = jitted.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("cudnn$fmha")


@pytest.mark.parametrize(
    ("tokens", "uses_cudnn"),
    [(63, False), (64, False), (65, True), (128, True), (197, True), (575, False), (576, False)],
)
def test_cudnn_gets_no_length_at_which_its_gradient_may_be_nan(tokens, uses_cudnn, with_cudnn):
    gradient = jax.jit(jax.grad(lambda x: fused_attention(x, x, x).sum()))
    inputs = jax.ShapeDtypeStruct((2, tokens, 2, 16), jnp.bfloat16)
    assert (cudnn_calls(gradient, inputs) > 0) == uses_cudnn


@pytest.mark.parametrize(("name", "uses_cudnn"), [("float32", False), ("bfloat16", True)])
def test_inference_in_bfloat16_uses_cudnn(name, uses_cudnn, with_cudnn):
    runner = model_of(VIT, name).runner
    forward = runner._forward(pick_outputs)._run
    assert (cudnn_calls(forward, runner._placed, PIXELS[:4], 1) > 0) == uses_cudnn


def test_inference_through_cudnns_call_stays_near_float32(with_cudnn, monkeypatch):
    if jax.default_backend() != "gpu":  # XLA's attention then stands in, behind the same call.
        real = jax.nn.dot_product_attention
        monkeypatch.setattr(
            jax.nn, "dot_product_attention", lambda *x, implementation, **more: real(*x, **more)
        )
    jax.clear_caches()
    exact = model_of(VIT).outputs(PIXELS)
    rounded = model_of(VIT, "bfloat16").outputs(PIXELS)
    assert 1e-4 < np.abs(rounded - exact).max() < 0.1


@pytest.mark.parametrize(("capability", "expected"), [("7.5", "float32"), ("9.0", "bfloat16")])
def test_auto_is_bfloat16_only_on_a_gpu_that_has_it(capability, expected, monkeypatch):
    device = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert precision.resolved_precision("auto", {"kernel": np.zeros((384, 384))}) == expected


@pytest.mark.parametrize(
    ("words", "before", "after"),
    [
        ("predict MODEL IMAGE", {}, "false"),
        ("serve MODEL", {}, "false"),
        ("label FOLDER", {}, "false"),
        ("predict MODEL IMAGE", {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ("sweep --config=quickstart --workdir=DIR", {}, None),
        ("--config=quickstart --workdir=DIR", {}, None),
    ],
)
def test_only_training_takes_most_of_a_gpus_memory_at_once(words, before, after, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(before))
    parse(words.split())
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == after
