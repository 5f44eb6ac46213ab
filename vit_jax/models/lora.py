"""LoRA (Hu et al. 2022, arXiv:2106.09685): fine-tuning by a low-rank change of each matrix.

    x W  becomes  x W + x A B,    with A [inputs, rank] and B [rank, outputs]

W stays frozen. At a rank of 8, A and B have a thirtieth of the weights of DINOv2-S, which leaves
little room to overfit or to forget. The paper's factor alpha / rank is 1 here: under Adam, the
learning rate does its job.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn

DOWN, UP = "lora_down", "lora_up"  # A and B.


def adaptable(method: Callable[..., Any]) -> Callable[..., Any]:
    """Gives each dense layer that the method calls an update of its module's `lora_rank`."""

    @functools.wraps(method)
    def adapted(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not module.lora_rank:
            return method(module, *args, **kwargs)
        # Flax sends every layer's call through an interceptor, so this fits any kind of block.
        with nn.intercept_methods(functools.partial(_with_update, module.lora_rank)):
            return method(module, *args, **kwargs)

    return adapted


def _with_update(rank: int, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer, output = context.module, call(*args, **kwargs)
    if type(layer) is not nn.Dense or context.method_name != "__call__" or layer.name in (DOWN, UP):
        return output
    down = nn.Dense(rank, use_bias=False, name=DOWN)
    # B starts at zero, so the model starts as exactly the pretrained one. If A did too, neither
    # would ever get a gradient.
    up = nn.Dense(layer.features, use_bias=False, kernel_init=nn.initializers.zeros, name=UP)
    return output + up(down(*args, **kwargs))


def merged(weights: dict[str, Any]) -> dict[str, Any]:
    """Gives the weights of the same function without LoRA, since x W + x A B = x (W + A B)."""
    weights = dict(weights)
    for layer in [name.partition(f"/{DOWN}/")[0] for name in weights if f"/{DOWN}/" in name]:
        down, up = (weights.pop(f"{layer}/{part}/kernel") for part in (DOWN, UP))
        weights[f"{layer}/kernel"] = weights[f"{layer}/kernel"] + down @ up
    return weights
