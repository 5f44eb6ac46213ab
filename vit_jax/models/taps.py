"""A head that reads several blocks, and not only the last one.

The last block of a pretrained ViT keeps what its pretraining needed, and drops the rest. Earlier
blocks still hold textures, and where in the image each thing is. On images unlike the pretraining
ones, a linear head does far better with those too (Evci et al. 2022, arXiv:2201.03529).
"""

from contextlib import nullcontext
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax import models
from vit_jax.models.blocks import Tokens


def encode_and_read(
    vit: Any, x: Tokens, grid: tuple[int, int], *, train: bool, **fields: Any
) -> Float[Array, "batch outputs"]:
    """Takes the place of `encode` and `readout` in a ViT that has `head_blocks`."""
    outputs = []
    with models.low_rank_updates(vit.lora_rank) if vit.lora_rank else nullcontext():
        for index in range(vit.depth):
            x = vit.make_block(index, **fields)(x, train=train)
            outputs.append(x)
    norm = vit.make_norm("norm")
    features = vit.pooled(norm(x), train=train)
    vit.sow("outputs", "features", features)  # This short vector still stands for the image.
    vit.sow("outputs", "blocks", outputs)
    if not vit.num_classes:
        for index in vit.head_blocks:  # What `features` would be if the model ended here.
            vit.sow("outputs", f"features_{index}", vit.pooled(norm(outputs[index]), train=train))
        return features
    taps = [tap(vit, outputs[index], grid, vit.head_grid) for index in vit.head_blocks]
    return nn.Dense(vit.num_classes, name="head")(jnp.concatenate(taps, axis=-1))


def tap(vit: Any, x: Tokens, grid: tuple[int, int], cells: int) -> Float[Array, "batch features"]:
    """Returns what the head reads of one block's output, after a norm that has no weights.

    With `cells` at 0, that is the class token, and the patches' mean and standard deviation. The
    deviation tells an even texture from a varied one. Otherwise the image is cut into `cells` x
    `cells` parts, and the head reads the mean of the patches in each.
    """
    x = x - x.mean(axis=-1, keepdims=True)
    x = x / jnp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)
    patches = x[:, len(vit.learned) : x.shape[1] - vit.registers]
    if not cells:
        learned = [x[:, index] for index in range(len(vit.learned))]
        mean = patches.mean(axis=1)
        deviation = jnp.sqrt(jnp.square(patches - mean[:, None]).mean(axis=1) + 1e-6)
        return jnp.concatenate([*learned, mean, deviation], axis=-1)
    shares = np.kron(_shares(grid[0], cells), _shares(grid[1], cells))  # [cells^2, patches]
    pooled = jnp.matmul(shares[None], patches)  # [batch, cells^2, width]
    return pooled.reshape(x.shape[0], cells * cells * x.shape[-1])


def _shares(patches: int, cells: int) -> np.ndarray:
    """Returns [cells, patches]: how much of each cell each patch covers, along one side."""
    slices = np.repeat(np.eye(patches, dtype=np.float32), cells, axis=0)  # `cells` for each patch.
    return slices.reshape(cells, patches, patches).mean(axis=1)
