"""Arguments that programs may still pass, and that say nothing about what a model computes.

They once asked for a shortcut in the last block. `fast/unread.py` now finds it by itself.
"""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp


class ReleasedViT(nn.Module):
    """Fixes the order of `ViT`'s first arguments. Their types and defaults are in `vit.py`."""

    num_classes: Any = None
    patch_size: Any = None
    width: Any = None
    depth: Any = None
    num_heads: Any = None
    mlp_ratio: Any = None
    head: Any = None
    pool: Any = None
    dropout: Any = None
    drop_path: Any = None
    activation: Any = None
    norm_eps: Any = None
    layer_scale: Any = None
    distill_token: Any = None
    stem: Any = None
    whiten: Any = None
    skip_unread: bool = True  # False has training and inference compute even what nothing reads.


def accept_old_arguments(block: Any, vit: Any) -> None:
    """`block(x, keep=N)` gives the first N tokens, and `vit.encode(x, read=N)` gives them all."""
    call, encode = block.__call__, vit.encode

    @functools.wraps(call)
    def call_keeping(self: Any, x: Any, *args: Any, keep: int | None = None, **kwargs: Any) -> Any:
        def for_every_query(mask: Any) -> Any:
            rows = jnp.arange(x.shape[1])
            return mask if mask is None else jnp.take(mask, rows, axis=2, mode="clip")

        if keep is None:
            return call(self, x, *args, **kwargs)
        mask = for_every_query(args[0] if args else kwargs.pop("mask", None))
        return call(self, x, mask, **kwargs)[:, :keep]

    @functools.wraps(encode)
    def encode_reading(self: Any, *args: Any, read: int | None = None, **kwargs: Any) -> Any:
        return encode(self, *args, **kwargs)

    block.__call__, vit.encode = call_keeping, encode_reading
