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
from flax.traverse_util import flatten_dict

from vit_jax.messages import InputError, listed

Replacement = Any  # An array or a number, or a function from the activation to another.
OUTPUTS = "outputs"  # The name of what the model itself gives.
_SUFFIXES = {"__call__": (), "attend": ("heads",), "attend_in_windows": ("heads",)}
_RECORDED: contextvars.ContextVar[dict[str, jax.Array]] = contextvars.ContextVar("activations")


def is_intercepted() -> bool:
    """Says whether any `nn.intercept_methods` is active, which Flax has no public way to ask.

    Should Flax move its stack, the answer is yes, and models run their reference implementation.
    """
    stack = getattr(nn.module, "_global_interceptor_stack", None)
    return stack is None or len(stack) > 0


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
            _RECORDED.get({})[name] = output  # The last visitor's output is the one recorded.
        return output

    with nn.intercept_methods(interceptor):
        yield


def replacing(
    replacements: Mapping[str, Replacement], *, per_image: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Replaces the named activations. An array stands for every image's, unless `per_image`."""

    def replace(name: str, old: jax.Array) -> jax.Array:
        if name not in replacements:
            return old
        replacement = replacements[name]
        is_function = callable(replacement)
        new = jnp.asarray(replacement(old) if is_function else replacement, old.dtype)
        has_batch_axis = per_image or is_function
        shape = old.shape if has_batch_axis else old.shape[1:]
        sizes = zip(reversed(new.shape), reversed(shape), strict=False)
        if new.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            whose = "" if has_batch_axis else "One image's "
            raise InputError(f"{whose}{name} has the shape {shape}, and was given {new.shape}.")
        return jnp.broadcast_to(new, old.shape)

    return _visiting(replace)


def of(
    module: nn.Module, variables: Any, images: jax.Array, replacements: Mapping[str, Replacement]
) -> dict[str, jax.Array]:
    """Returns every activation, in layer order. A layer that runs twice gives its last output."""
    found: dict[str, jax.Array] = {}
    token = _RECORDED.set(found)
    try:
        with replacing(replacements, per_image=True):  # Visiting a layer records its output.
            _, sown = module.apply(variables, images, train=False, mutable="intermediates")
    finally:
        _RECORDED.reset(token)
    intermediates = flatten_dict(sown.get("intermediates", {}), sep="/")
    return found | {name: values[-1] for name, values in intermediates.items()}


def require_known(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 5, 0.3) or known
            raise InputError(f"This model has no activation {name!r}. It has:{listed(close)}")
