"""The care of `ViT`'s arguments, which says nothing about what a model computes.

`keep`, `read` and `skip_unread` asked for a shortcut that `fast/unread.py` finds by itself.
"""

import functools
from typing import Any, ClassVar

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
    choices: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __post_init__(self) -> None:
        for name, allowed in self.choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name}={getattr(self, name)!r} must be {' or '.join(allowed)}.")
        super().__post_init__()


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
