"""Checks that a layer's method, which may have been edited, still computes a kernel's formula.

Both are traced on the shapes of the call, and their operations are compared. So a comment or a new
name changes nothing, while any change to the arithmetic or to its gradient is seen.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.core
import flax.linen as nn
import jax

# The fields of Flax's layers that matter only to `init`, or not to the arithmetic at all.
_HARMLESS = (
    "parent",
    "name",
    "param_dtype",
    "kernel_init",
    "bias_init",
    "scale_init",
    "embedding_init",
)


def computes(
    layer: nn.Module,
    method: Callable[..., Any],
    formula: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> bool:
    """Says whether the method and the formula trace alike. Each runs on a copy of the layer."""
    try:
        live = _operations(layer, nn.module.wrap_method_once(method), args, kwargs)
        return live == _operations(layer, formula, args, kwargs)
    except Exception:
        # The method may take other arguments or need random keys, or a library may have changed.
        # The method then runs as it is written, and raises any fault of its own.
        return False


def _operations(layer: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> str:
    """Returns, as text, the operations behind the function's output and behind what it sows.

    Flax has no public way to copy a bound layer, nor JAX to drop dead code. This is the one place
    that relies on their internals, and `computes` falls back if they change.
    """
    from jax.interpreters.partial_eval import dce_jaxpr

    real: Any = layer.scope
    before = jax.tree.map(lambda x: x, flax.core.unfreeze(real.variables()))
    known = {id(leaf) for leaf in jax.tree.leaves(before)}
    scope = flax.core.Scope(before, name=real.name, mutable=real.mutable, path=real.path)
    copy = layer.clone(parent=scope, _deep_clone=True)
    object.__setattr__(copy, "parent", layer.parent)

    def run(*args: Any) -> Any:
        output = function(copy, *args, **kwargs)
        return output, [x for x in jax.tree.leaves(scope.variables()) if id(x) not in known]

    jaxpr = jax.make_jaxpr(run)(*args).jaxpr
    return str(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0])


def only_sets(layer: nn.Module, *understood: str) -> bool:
    """Says whether a layer of Flax's own has every field but these at its default."""
    return all(
        getattr(layer, field.name) is field.default
        for field in dataclasses.fields(layer)
        if field.name not in (*_HARMLESS, *understood)
    )
