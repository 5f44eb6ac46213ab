"""Compute, counted as published figures count it: the matrix products of the plain model."""

import math
from typing import Any


def product_flops(jaxpr: Any, scope: str = "") -> int:
    """Of the matrix products and convolutions in a jaxpr, or of those under a name scope."""
    total = 0
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        name, params = equation.primitive.name, equation.params
        inside = scope in str(equation.source_info.name_stack)
        shapes = [variable.aval.shape for variable in equation.invars]
        if name == "dot_general" and inside:
            summed = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * summed
        elif name == "conv_general_dilated" and inside:
            outputs = shapes[1][params["dimension_numbers"].rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * math.prod(shapes[1]) // outputs
        for inner in params.values():
            if hasattr(inner, "eqns") or hasattr(inner, "jaxpr"):
                total += product_flops(inner, "" if inside else scope) * params.get("length", 1)
    return total
