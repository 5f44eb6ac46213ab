"""The three files of the paper's ViT are what runs, and the options' files load only when used."""

import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.support import ROOT, assert_equal, random_variables
from vit_jax import models
from vit_jax.models import attention, blocks, vit

IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
SIZE = (3, 4, 8, 1, 2)
METHODS = [
    *((vit.VisionTransformer, name) for name in ("__call__", "embed", "embed_patches", "encode")),
    *((vit.VisionTransformer, name) for name in ("add_class_token", "add_positions", "pooled")),
    *((vit.VisionTransformer, name) for name in ("readout", "make_block", "make_norm")),
    *((blocks.Block, name) for name in ("__call__", "make_layers", "make_norm")),
    *((attention.MultiHeadAttention, name) for name in ("__call__", "attend", "score_bias")),
]


def test_the_papers_vit_gives_the_logits_of_the_public_vit():
    variables = random_variables(models.ViT(*SIZE), IMAGES, train=False)

    def logits(module):
        return jax.jit(lambda x: module.apply(variables, x, train=False))(IMAGES)

    assert_equal(logits(vit.VisionTransformer(*SIZE)), logits(models.ViT(*SIZE)))


@pytest.mark.parametrize(("cls", "method"), METHODS)
def test_an_edit_to_any_of_the_papers_methods_reaches_the_public_vit(cls, method, monkeypatch):
    def edited(*_, **__):
        raise NotImplementedError("the edit ran")

    monkeypatch.setattr(cls, method, edited)
    with pytest.raises(NotImplementedError, match="the edit ran"):
        random_variables(models.ViT(*SIZE), IMAGES, train=False)


def test_an_interceptor_sees_each_layer_called_once():
    paths = []

    def record(method, args, kwargs, context):
        if context.method_name == "__call__":
            paths.append(context.module.path)
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        random_variables(models.ViT(*SIZE), IMAGES, train=False)
    assert [paths.count(path) for path in [(), ("block_0",), ("block_0", "attn")]] == [1, 1, 1]


def test_the_public_classes_can_be_imported_from_the_papers_files():
    assert vit.ViT is models.ViT
    assert blocks.EncoderBlock is models.EncoderBlock
    assert attention.Attention is models.Attention


@pytest.mark.slow
def test_mini_vit_imports_no_option_and_no_kernel_that_it_does_not_use():
    script = """
import sys, jax
from vit_jax.models import PRESETS, ViT
from vit_jax.runtime.kernels import LayerOptions
vit = ViT(10, **PRESETS["mini"])
images = jax.numpy.zeros((1, 32, 32, 3))
with LayerOptions("cpu").applied():
    init = lambda: vit.init(jax.random.key(0), images, train=False)
    jax.eval_shape(lambda: vit.apply(init(), images, train=True))
print(*sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    names = [name.rpartition(".") for name in run.stdout.decode().split()]
    files = {last for package, _, last in names if package == "vit_jax.models"}
    kernels = {last for package, _, last in names if package == "vit_jax.runtime.kernels"}
    assert files == {"attention", "blocks", "vit", "options", "conventions", "positions"}
    assert kernels == {"table", "cpu", "formulas", "guard", "unread"}
