"""LoRA (Hu et al. 2022, arXiv:2106.09685): fine-tuning by a low-rank change of each matrix.

    x W  becomes  x W + x A B,    with A [inputs, rank] and B [rank, outputs]

W stays frozen. At a rank of 8, A and B have a thirtieth of the weights of DINOv2-S, which leaves
little room to overfit or to forget. The paper's factor alpha / rank is 1 here: under Adam, the
learning rate does its job.
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn

DOWN = "lora_down"  # A
UP = "lora_up"  # B


def low_rank_updates(rank: int) -> AbstractContextManager[None]:
    """Returns a context in which each dense layer that is called gets an update of this rank."""
    # Flax sends every layer's call through an interceptor, so this fits any kind of block.
    return nn.intercept_methods(functools.partial(_with_update, rank))


def _with_update(rank: int, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    output = call(*args, **kwargs)
    if type(layer) is not nn.Dense or context.method_name != "__call__" or layer.name in (DOWN, UP):
        return output
    down = nn.Dense(rank, use_bias=False, name=DOWN)
    # B starts at zero, so the model starts as exactly the pretrained one. If A did too, neither
    # would ever get a gradient.
    up = nn.Dense(layer.features, use_bias=False, kernel_init=nn.initializers.zeros, name=UP)
    return output + up(down(*args, **kwargs))


def merged(weights: dict[str, Any]) -> dict[str, Any]:
    """Returns the weights of the same function without LoRA, since x W + x A B = x (W + A B)."""
    weights = dict(weights)
    for layer in [name.partition(f"/{DOWN}/")[0] for name in weights if f"/{DOWN}/" in name]:
        down = weights.pop(f"{layer}/{DOWN}/kernel")
        up = weights.pop(f"{layer}/{UP}/kernel")
        weights[f"{layer}/kernel"] = weights[f"{layer}/kernel"] + down @ up
    return weights
