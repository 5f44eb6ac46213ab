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
from jax.interpreters.partial_eval import dce_jaxpr


def computes(
    layer: nn.Module,
    method: Callable[..., Any],
    formula: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> bool:
    """Says whether the method and the formula trace alike. Each runs on a copy of the layer."""
    real: Any = layer.scope

    def on_a_copy(function: Callable[..., Any]) -> Callable[..., Any]:
        before = jax.tree.map(lambda x: x, flax.core.unfreeze(real.variables()))
        known = {id(leaf) for leaf in jax.tree.leaves(before)}
        scope = flax.core.Scope(before, name=real.name, mutable=real.mutable, path=real.path)
        copy = layer.clone(parent=scope, _deep_clone=True)
        object.__setattr__(copy, "parent", layer.parent)

        def run(*args: Any) -> Any:
            output = function(copy, *args, **kwargs)
            return output, [x for x in jax.tree.leaves(scope.variables()) if id(x) not in known]

        return run

    live, expected = on_a_copy(nn.module.wrap_method_once(method)), on_a_copy(formula)
    try:
        return _operations(live, args) == _operations(expected, args)
    except Exception:  # Other arguments, or a need for random keys. A real fault is raised later.
        return False


def _operations(function: Callable[..., Any], args: Any) -> str:
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return str(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0])


def only_sets(layer: nn.Module, *understood: str) -> bool:
    """Whether a layer of Flax's own has every other field at its default."""
    harmless = ("parent", "name", "param_dtype", *understood)
    return all(
        getattr(layer, field.name) is field.default
        for field in dataclasses.fields(layer)
        if field.name not in harmless and not field.name.endswith("_init")
    )
