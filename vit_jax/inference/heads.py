"""The layer called `head`: what it is given in a real forward pass, or something in its place."""

import contextlib
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

HEADS = ("params/head/", "params/distill_head/", "params/pre_logits/")


@contextlib.contextmanager
def at_the_head(features: jax.Array | None = None) -> Iterator[list[jax.Array]]:
    """Yields a list that gets the head's input. With `features`, the head reads those instead."""
    seen: list[jax.Array] = []

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        path = context.module.path if context.method_name == "__call__" else None
        if path == ("head",) and args:
            seen.append(args[0])
            args = args if features is None else (features, *args[1:])
        elif path == ("distill_head",) and features is not None:  # A probe leaves it at zero.
            args = (jnp.zeros(args[0].shape, args[0].dtype),)
        return method(*args, **kwargs)

    with nn.intercept_methods(intercept):
        yield seen
