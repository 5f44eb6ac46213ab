"""Reads and replaces what a model's layers give, by name, through Flax's interceptors.

A layer's name is its path, as in `block_0/mlp`. Each attention has two more: `.../heads`, its
heads' results before they are mixed, and `.../attention`, their weights, which can only be read.
"""

import contextlib
import contextvars
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import _global_interceptor_stack
from flax.traverse_util import flatten_dict

from vit_jax.messages import InputError, listed

Replacement = Any  # An array or a number, or a function from the activation to another.
OUTPUTS = "outputs"  # The name of what the model itself gives.
_SUFFIXES = {"__call__": (), "attend": ("heads",), "attend_in_windows": ("heads",)}
_RECORDED: contextvars.ContextVar[dict[str, jax.Array]] = contextvars.ContextVar("activations")


def is_intercepted() -> bool:
    return bool(len(_global_interceptor_stack))  # Flax has no public way to ask.


@contextlib.contextmanager
def _visiting(visit: Callable[[str, jax.Array], jax.Array]) -> Iterator[None]:
    """Passes each layer's output through `visit`, with its name. The newest visitor goes first."""
    running: set[str] = set()  # A method may call its parent class's, and is still one layer.

    def interceptor(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        suffix = _SUFFIXES.get(context.method_name)
        name = "/".join((*context.module.path, *(suffix or ()))) or OUTPUTS
        if suffix is None or name in running:
            return method(*args, **kwargs)
        running.add(name)
        try:
            output = method(*args, **kwargs)
        finally:
            running.remove(name)
        if isinstance(output, jax.Array):
            output = visit(name, output)
            _RECORDED.get({})[name] = output  # The last visitor's is what the next layer gets.
        return output

    with nn.intercept_methods(interceptor):
        yield


def replacing(
    replacements: Mapping[str, Replacement], *, per_image: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Unless arrays are `per_image`, they are the same for all, since batches vary in size."""

    def replace(name: str, old: jax.Array) -> jax.Array:
        if name not in replacements:
            return old
        is_function = callable(new := replacements[name])
        new = jnp.asarray(new(old) if is_function else new, old.dtype)
        shape = old.shape if per_image or is_function else old.shape[1:]
        sizes = zip(reversed(new.shape), reversed(shape), strict=False)
        if new.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            whose = "" if per_image or is_function else "One image's "
            raise InputError(f"{whose}{name} has the shape {shape}, and was given {new.shape}.")
        return jnp.broadcast_to(new, old.shape)

    return _visiting(replace)


def of(
    module: nn.Module, variables: Any, images: jax.Array, replacements: Mapping[str, Replacement]
) -> dict[str, jax.Array]:
    """Every activation, in the order of the layers. One that runs twice gives its last."""
    found: dict[str, jax.Array] = {}
    token = _RECORDED.set(found)
    try:
        with replacing(replacements, per_image=True):  # It visits every layer, and so records it.
            _, sown = module.apply(variables, images, train=False, mutable="intermediates")
    finally:
        _RECORDED.reset(token)
    return found | {
        n: x[-1] for n, x in flatten_dict(sown.get("intermediates", {}), sep="/").items()
    }


def require_known(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 5, 0.3) or known
            raise InputError(f"This model has no activation {name!r}. It has:{listed(close)}")
