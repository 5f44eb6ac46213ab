"""A head that reads several blocks, against the plain ViT's blocks and NumPy."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from tests.support import assert_close, random_variables
from vit_jax.models import ViT
from vit_jax.models.lora import merged

SIZES = {"patch_size": 2, "width": 8, "depth": 3, "num_heads": 2, "registers": 1}
IMAGES = np.random.default_rng(0).normal(size=(2, 6, 8, 3)).astype(np.float32)  # 3x4 patches.


@pytest.mark.parametrize("cells", [0, 2])
def test_the_head_reads_the_normed_outputs_of_its_blocks(cells):
    tapped = ViT(5, **SIZES, head_blocks=(0, 2), head_grid=cells)
    variables = random_variables(tapped, IMAGES, train=False)

    def is_block(layer: nn.Module, method: str) -> bool:
        return method == "__call__" and str(layer.name).startswith("block_")

    plain = jax.jit(
        lambda x: ViT(0, **SIZES).apply(variables, x, train=False, capture_intermediates=is_block)
    )
    blocks = plain(IMAGES)[1]["intermediates"]
    features = []
    for name in ("block_0", "block_2"):
        x = np.array(blocks[name]["__call__"][0])
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        patches = x[:, 1:13].reshape(2, 3, 4, 8)
        if cells:  # The middle row of patches is half in the upper cells, and half in the lower.
            halves = patches.repeat(2, axis=1).reshape(2, 2, 3, 2, 2, 8)
            features.append(halves.mean(axis=(2, 4)).reshape(2, -1))
        else:
            features += [x[:, 0], patches.mean(axis=(1, 2)), patches.std(axis=(1, 2))]
    head = variables["params"]["head"]
    expected = np.hstack(features) @ head["kernel"] + head["bias"]
    assert_close(jax.jit(lambda x: tapped.apply(variables, x, train=False))(IMAGES), expected, 1e-4)


def test_lora_reaches_the_blocks_that_the_head_reads():
    tapped = ViT(5, **SIZES, head_blocks=(0, 2), lora_rank=2)
    variables = random_variables(tapped, IMAGES, train=False)
    weights = flatten_dict(variables, sep="/")
    assert "params/block_0/attn/query/lora_up/kernel" in weights

    def logits(model, variables):
        return jax.jit(functools.partial(model.apply, train=False))(variables, IMAGES)

    expected = logits(tapped.clone(lora_rank=0), unflatten_dict(merged(weights), sep="/"))
    assert_close(logits(tapped, variables), expected, 1e-4)
