"""What can be read from a traced computation: its identity, its precision and its size."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.cache import digest


def inner_jaxprs(equation: Any) -> list[Any]:
    """The bodies of a call, a loop or a branch."""
    return [x for x in jax.tree.leaves(list(equation.params.values())) if hasattr(x, "eqns")]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def fingerprint(jaxpr: Any, *arrays: Any) -> str:
    """A hash of the operations, of the constants that they close over, and of `arrays`."""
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
    """The relative rounding step of the narrowest floating-point type that it computes in."""
    return max((float(jnp.finfo(x.dtype).eps) for x in _arrays(jaxpr)), default=0.0)


def bytes_per_example(for_one: Any, for_two: Any) -> int:
    """How much the largest intermediate array grows with each example, from two traces."""
    sizes = ([x.size * x.dtype.itemsize for x in _arrays(each)] for each in (for_one, for_two))
    return max(set(next(sizes)) ^ set(next(sizes)), default=2) // 2
