"""Compute, counted as published figures count it: the matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from vit_jax.runtime.jaxprs import equations, inner_jaxprs


def needed(traced: Any) -> Any:
    """The trace without the operations that its outputs do not depend on."""
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars), instantiate=True)
    return traced.replace(jaxpr=jaxpr, consts=traced.consts)


def product_flops(jaxpr: Any) -> int:
    """The count for a trace whose cost does not depend on its inputs' values."""
    return sum(map(_flops, jaxpr.eqns))


def depends_on_values(jaxpr: Any) -> bool:
    """Whether it has products in a branch or in a loop of unknown length."""
    return any(
        each.primitive.name in ("cond", "while") and _flops(each) for each in equations(jaxpr)
    )


def _flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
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


def measured_flops(closed: Any, inputs: Sequence[Any]) -> tuple[list[Any], int]:
    """Runs a trace, and gives its outputs and the count of the branches and turns that it took."""
    jaxpr, total = getattr(closed, "jaxpr", closed), 0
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
        name, params, args = equation.primitive.name, equation.params, read(equation.invars)
        bodies = inner_jaxprs(equation)
        if name == "cond":
            outputs = run(params["branches"][int(args[0])], args[1:])
        elif name == "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            outputs = args[second:]
            while np.any(run(params["cond_jaxpr"], [*args[:first], *outputs])[0]):
                outputs = run(params["body_jaxpr"], [*args[first:second], *outputs])
        elif not any(map(depends_on_values, bodies)):
            total += _flops(equation)
            outputs = equation.primitive.bind(*args, **equation.primitive.get_bind_params(params))
            outputs = outputs if equation.primitive.multiple_results else [outputs]
        elif name == "scan":
            outputs = _scan(equation, args, run)
        else:
            outputs = run(bodies[0], args)
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars), total


def _scan(equation: Any, args: list[Any], run: Any) -> list[Any]:
    """The inputs are constants, carries and stacks. Only a stack has more axes than in the body."""
    body, order = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
    whole = sum(np.ndim(x) == inner.ndim for x, inner in zip(args, body.in_avals, strict=True))
    pairs = zip(equation.outvars, body.out_avals, strict=True)
    carries = sum(var.aval.ndim == inner.ndim for var, inner in pairs)
    constants, carry = args[: whole - carries], args[whole - carries : whole]
    rows: list[Any] = []
    for index in range(equation.params["length"])[::order]:
        outputs = run(body, [*constants, *carry, *(x[index] for x in args[whole:])])
        carry, rows = outputs[:carries], [*rows, outputs[carries:]]
    return [*carry, *(jax.numpy.stack(column[::order]) for column in zip(*rows, strict=True))]
