"""What can be read from a traced computation: its identity, its size and its FLOPs."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from vit_jax.cache import digest


def inner_jaxprs(equation: Any) -> list[Any]:
    """Returns the bodies of a call, a loop or a branch."""
    return [x for x in jax.tree.leaves(list(equation.params.values())) if hasattr(x, "eqns")]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yields every operation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def fingerprint(jaxpr: Any, *arrays: Any) -> str:
    """Returns a hash of the operations, of the constants that they close over, and of `arrays`."""
    bodies = [jaxpr, *(inner for each in equations(jaxpr) for inner in inner_jaxprs(each))]
    values = [*(x for body in bodies for x in getattr(body, "consts", ())), *arrays]
    return digest(re.sub(r" at 0x\w+", "", str(jaxpr)), *map(_as_numpy, values))


def _as_numpy(x: Any) -> np.ndarray:
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def float_arrays(jaxpr: Any) -> list[Any]:
    outputs = (var.aval for equation in equations(jaxpr) for var in equation.outvars)
    return [x for x in outputs if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)]


# Compute is counted as published figures count it: by matrix products and convolutions.


def needed(traced: Any) -> Any:
    """Returns the trace without the operations that its outputs do not depend on."""
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars), instantiate=True)
    return traced.replace(jaxpr=jaxpr, consts=traced.consts)


def product_flops(jaxpr: Any) -> int:
    """Returns the count for a trace whose cost does not depend on its inputs' values."""
    return sum(map(equation_flops, jaxpr.eqns))


def depends_on_values(jaxpr: Any) -> bool:
    """Says whether a trace has products in a branch, or in a loop of unknown length."""
    branching = (each for each in equations(jaxpr) if each.primitive.name in ("cond", "while"))
    return any(map(equation_flops, branching))


def equation_flops(equation: Any) -> int:
    name = equation.primitive.name
    params = equation.params
    if name in ("dot_general", "ragged_dot_general"):
        left, right = (var.aval.shape for var in equation.invars[:2])
        ragged = params.get("ragged_dot_dimension_numbers")
        summed, batch = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
        # Each row of a ragged product meets only its own group's matrix.
        shared = {*summed[1], *batch[1], *(ragged.rhs_group_dimensions if ragged else ())}
        return 2 * math.prod(left) * math.prod(n for i, n in enumerate(right) if i not in shared)
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval.shape
        taps = math.prod(kernel) // kernel[params["dimension_numbers"].rhs_spec[0]]
        # The gradient of a strided convolution is spread out with zeros, which cost nothing.
        return 2 * equation.outvars[0].aval.size * taps // math.prod(params["lhs_dilation"])
    repeats = params["length"] if name == "scan" else 1
    return repeats * sum(map(product_flops, inner_jaxprs(equation)))
