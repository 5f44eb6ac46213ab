"""What can be read from a traced computation: its identity, its precision and its size."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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


def _arrays(jaxpr: Any) -> list[Any]:
    outputs = (var.aval for equation in equations(jaxpr) for var in equation.outvars)
    return [x for x in outputs if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)]


def coarsest_epsilon(jaxpr: Any) -> float:
    """Returns the relative rounding step of the narrowest floating-point type in the trace."""
    return max((float(jnp.finfo(x.dtype).eps) for x in _arrays(jaxpr)), default=0.0)


def bytes_per_example(for_one: Any, for_two: Any) -> int:
    """Returns how much the largest intermediate array grows with each example, from two traces."""
    with_one = {x.size * x.dtype.itemsize for x in _arrays(for_one)}
    with_two = {x.size * x.dtype.itemsize for x in _arrays(for_two)}
    return max(with_one ^ with_two, default=2) // 2  # Sizes in both traces are those of weights.
