"""An accelerator rounds the factors of a float32 product, unless the precision is "highest".

These tests make the CPU do the same. The checks of exports and of changed code must still pass.
"""

import jax
import numpy as np
import pytest

import vit_jax
from vit_jax.export import export
from vit_jax.inference import onnx_graph
from vit_jax.runtime import placement
from vit_jax.workdir import code

pytestmark = pytest.mark.slow


@pytest.fixture
def round_products(trained, monkeypatch):
    """Once this is called, dense layers round as a TPU does, which is coarser than TF32."""
    exact_product = jax.lax.dot_general

    def product(left, right, *args, **kwargs):
        if jax.config.jax_default_matmul_precision != "highest":
            left = jax.lax.reduce_precision(left, exponent_bits=8, mantissa_bits=7)
            right = jax.lax.reduce_precision(right, exponent_bits=8, mantissa_bits=7)
        return exact_product(left, right, *args, **kwargs)

    def start():
        pixels = vit_jax.load(trained).preprocessing.noise(4)
        exact = vit_jax.load(trained).outputs(pixels)
        monkeypatch.setattr(placement, "platform_of", lambda devices: "tpu")
        monkeypatch.setattr(jax.lax, "dot_general", product)
        rounded = vit_jax.load(trained).outputs(pixels)
        assert np.abs(rounded - exact).max() > 1e-3 * max(1, np.abs(exact).max())

    with jax.default_matmul_precision("default"):
        yield start


def test_rounding_is_not_taken_for_changed_code(trained, colours, round_products, cli, monkeypatch):
    round_products()
    monkeypatch.setitem(code._package_files(), "vit_jax/models/blocks.py", "another hash")
    status, _, err = cli("predict", trained, colours / "test/red/0.png")
    assert (status, err) == (0, "")


def test_rounding_does_not_fail_an_export_to_transformers(trained, round_products, tmp_path):
    round_products()
    found = export(vit_jax.load(trained), "transformers", tmp_path / "model")
    assert float(found.split()[-1]) < 1e-4


def test_rounding_does_not_fail_the_check_of_an_onnx_file(trained, round_products, tmp_path):
    pytest.importorskip("jax2onnx", reason="needs the onnx extra")
    model = vit_jax.load(trained)
    export(model, "onnx", tmp_path / "model.onnx")
    round_products()

    def probabilities(images):
        return jax.nn.softmax(model.module.apply(model.variables, images, train=False))

    gap = onnx_graph.check(tmp_path / "model.onnx", probabilities, model.preprocessing, "Export")
    assert gap < 1e-5
