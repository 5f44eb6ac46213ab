"""What training and the tools may assume of any model, whether it is ours or the user's."""

import dataclasses
import re
from typing import Any

import flax.core
import flax.linen as nn

from vit_jax.models.blocks import Block

# These collections hold what one forward pass sowed. All others are the model's variables.
SOWN = ("intermediates", "outputs", "losses", "logs")
STORED = flax.core.DenyList(SOWN)
HEADS = ("params/head/", "params/distill_head/", "params/pre_logits/")


def is_block(layer: nn.Module) -> bool:
    """Says whether a layer is a `Block`, is named `block_N`, or sets `counts_as_block`."""
    is_named = bool(re.fullmatch(r"blocks?_\d+", str(layer.name)))
    return is_named or isinstance(layer, Block) or getattr(type(layer), "counts_as_block", False)


def fields_of(module: Any) -> dict[str, dataclasses.Field[Any]]:
    """Returns the fields of a module or of its class, without the two that Flax adds."""
    fields = dataclasses.fields(module)
    return {field.name: field for field in fields if field.name not in ("parent", "name")}
