"""Counts the products of a step whose cost depends on its values, by running its trace.

A mixture of experts, or a model that stops early, takes other branches for other inputs.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from vit_jax.runtime import hosts
from vit_jax.runtime.jaxprs import depends_on_values, equation_flops, inner_jaxprs

DRAWS = 8  # The cost is the mean over so many dropout keys.


def mean_flops(traced: Any, inputs: Any) -> float:
    """Returns the mean count of a trace whose arguments are these inputs and then a random key."""
    leaves = jax.tree.leaves(inputs)
    arrays = [hosts.to_host(x) if isinstance(x, jax.Array) else x for x in leaves]
    counts = [measured_flops(traced, [*arrays, jax.random.key(n)])[1] for n in range(DRAWS)]
    return float(np.mean(counts))


def measured_flops(closed: Any, inputs: Sequence[Any]) -> tuple[list[Any], int]:
    """Runs a trace, and returns its outputs and the count of the branches that it took."""
    jaxpr = getattr(closed, "jaxpr", closed)
    total = 0
    given = [*getattr(closed, "consts", ()), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(variables: Any) -> list[Any]:
        return [var.val if isinstance(var, Literal) else values[var] for var in variables]

    def run(body: Any, inputs: Sequence[Any]) -> list[Any]:
        nonlocal total
        outputs, flops = measured_flops(body, inputs)
        total += flops
        return outputs

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        params = equation.params
        args = read(equation.invars)
        bodies = inner_jaxprs(equation)
        if name == "cond":
            outputs = run(params["branches"][int(args[0])], args[1:])
        elif name == "while":
            first = params["cond_nconsts"]  # The condition's constants, then the body's.
            second = first + params["body_nconsts"]
            outputs = args[second:]
            while np.any(run(params["cond_jaxpr"], [*args[:first], *outputs])[0]):
                outputs = run(params["body_jaxpr"], [*args[first:second], *outputs])
        elif not any(map(depends_on_values, bodies)):
            total += equation_flops(equation)
            outputs = equation.primitive.bind(*args, **equation.primitive.get_bind_params(params))
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        elif name == "scan":
            outputs = _scan(equation, args, run)
        else:
            outputs = run(bodies[0], args)
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars), total


def _scan(equation: Any, args: list[Any], run: Any) -> list[Any]:
    """Runs a scan, whose inputs are constants, carries, and stacks with one more axis."""
    body = equation.params["jaxpr"]
    order = -1 if equation.params["reverse"] else 1
    whole = sum(np.ndim(x) == inner.ndim for x, inner in zip(args, body.in_avals, strict=True))
    pairs = zip(equation.outvars, body.out_avals, strict=True)
    carries = sum(var.aval.ndim == inner.ndim for var, inner in pairs)
    constants = args[: whole - carries]
    carry = args[whole - carries : whole]
    rows: list[Any] = []
    for index in range(equation.params["length"])[::order]:
        outputs = run(body, [*constants, *carry, *(x[index] for x in args[whole:])])
        carry = outputs[:carries]
        rows.append(outputs[carries:])
    return [*carry, *(jax.numpy.stack(column[::order]) for column in zip(*rows, strict=True))]
