"""Leaves out the rows that nothing reads, such as the patch tokens of a ViT's last block.

Only the class token of that block reaches the head, which makes a fifth of Mini-ViT's work idle.
XLA drops unused arrays, but not unused parts of one. So this file walks the traced operations
backwards to learn how much of each array is read, and then runs them on that much. Nothing is
assumed about the model: an unknown operation gets its whole inputs, as does all that feeds it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Literal

T = TypeVar("T")
Box = tuple[int, ...]  # The first so many entries along each axis.
Axes = dict[int, int]  # An input's axes that pass through, entry by entry, to the output's.

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "abs", "sign", "select_n", "clamp"),
    *("exp", "log", "log1p", "erf", "erfc", "tanh", "logistic", "sin", "cos", "sqrt", "rsqrt"),
    *("pow", "integer_pow", "square", "gt", "ge", "lt", "le", "eq", "ne", "and", "or", "not"),
    *("convert_element_type", "stop_gradient", "copy"),
}
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}
_KERNELS: dict[str, tuple[Callable[..., Any], str]] = {}


def kernel_for_each(unit: str) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Declares that a kernel treats each "row", "query" or "biased query" alone.

    A jitted kernel is one operation in a trace, known by its name. The kernel is called again with
    that operation's arrays, so an argument that may be None must come last and have a default.
    """

    def declare(function: Callable[..., T]) -> Callable[..., T]:
        _KERNELS[function.__name__] = (function, unit)
        return jax.jit(function)

    return declare


def without_unread(compute: Callable[[], T]) -> T:
    """Runs `compute()` on only the rows that are read, to the same values and gradients."""
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    outputs = _run(closed, [], [var.aval.shape for var in closed.jaxpr.outvars])
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _passing_axes(step: Any) -> list[Axes]:
    """Returns, for each input of an operation, the axes that pass through to its output."""
    name = step.primitive.name
    params = step.params
    shapes = [var.aval.shape for var in step.invars]
    first = shapes[0] if shapes else ()
    out = step.outvars[0].aval.shape if step.outvars else ()

    def others(shape: Box, *gone: Sequence[int]) -> list[int]:
        return [axis for axis in range(len(shape)) if not any(axis in axes for axes in gone)]

    def in_order(axes: Sequence[int], start: int = 0) -> Axes:
        return {axis: place for place, axis in enumerate(axes, start)}

    found: list[Axes] = []
    if name in _ELEMENTWISE or name == "concatenate":
        joined = [params.get("dimension", -1)]
        found = [{axis: axis for axis in others(shape, joined)} for shape in shapes]
    elif name == "slice":
        found = [{axis: axis for axis in others(first)}]
    elif name in ("reduce_sum", "reduce_max", "reduce_min", "squeeze"):
        found = [in_order(others(first, params.get("axes", params.get("dimensions"))))]
    elif name == "transpose":
        found = [in_order(params["permutation"])]
    elif name == "broadcast_in_dim":
        found = [dict(enumerate(params["broadcast_dimensions"]))]
    elif name == "reshape" and params["dimensions"] is None:
        starts = {math.prod(out[:axis]): axis for axis in others(out) if out[axis] > 1}
        before = {axis: math.prod(first[:axis]) for axis in others(first)}
        found = [{axis: starts[size] for axis, size in before.items() if size in starts}]
    elif name == "dot_general":
        place = len(params["dimension_numbers"][1][0])
        for shape, summed, batch in zip(shapes, *params["dimension_numbers"], strict=True):
            free = others(shape, summed, batch)
            found.append(in_order(batch) | in_order(free, place))
            place += len(free)
    elif kernel := _kernel(step):
        found = {
            "row": [in_order(range(len(first) - 1))],
            "query": ([{1: 1}] if len(shapes) == 3 else []),  # A fourth array would be a mask.
            "biased query": ([{1: 1}, {}, {}, {2: 1}] if len(shapes) == 4 else []),
        }[kernel[1]]
    found += [{}] * (len(shapes) - len(found))
    return [
        {axis: to for axis, to in axes.items() if shape[axis] == out[to]}
        for axes, shape in zip(found, shapes, strict=True)
    ]


def _kernel(step: Any) -> tuple[Callable[..., Any], str] | None:
    kernel = _KERNELS.get(step.params["name"]) if step.primitive.name == "jit" else None
    return kernel if kernel and _is_unchanged(kernel[0], step.params["jaxpr"]) else None


@functools.lru_cache(maxsize=256)
def _is_unchanged(kernel: Callable[..., Any], traced: Any) -> bool:
    """Checks that a kernel is still itself. `vmap` and `grad` keep only its name."""
    inputs = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in traced.in_avals
    ]
    try:
        return str(jax.make_jaxpr(kernel)(*inputs).jaxpr) == str(traced.jaxpr)
    except (TypeError, ValueError, IndexError):
        return False


def _is_opened(step: Any, wanted: list[Box | None]) -> bool:
    """Says whether to look inside a jitted call, as much of `jax.numpy` is, for unread rows."""
    whole = [var.aval.shape for var in step.outvars]
    return step.primitive.name == "jit" and not _kernel(step) and wanted != whole


def _inputs_read(step: Any, wanted: list[Box | None]) -> list[Box | None]:
    if _is_opened(step, wanted):
        inner = step.params["jaxpr"].jaxpr
        return list(map(_parts_read(inner, wanted).get, inner.invars))
    boxes: list[Box | None] = []
    for var, axes in zip(step.invars, _passing_axes(step), strict=True):
        most = step.params["limit_indices"] if step.primitive.name == "slice" else var.aval.shape
        out = wanted[0] if axes and wanted[0] else ()
        boxes.append(tuple(out[axes[a]] if a in axes else size for a, size in enumerate(most)))
    return boxes


def _parts_read(jaxpr: Any, wanted: list[Box | None]) -> dict[Any, Box]:
    """Returns how much of each variable is read, if `wanted` is read of the outputs."""
    read: dict[Any, Box] = {}

    def note(variables: Any, boxes: list[Box | None]) -> None:
        for var, box in zip(variables, boxes, strict=True):
            if box is not None and not isinstance(var, Literal):
                read[var] = tuple(map(max, box, read.get(var, box)))

    note(jaxpr.outvars, wanted)
    for step in reversed(jaxpr.eqns):
        if step.effects or any(var in read for var in step.outvars):
            note(step.invars, _inputs_read(step, list(map(read.get, step.outvars))))
    return read


def _run(closed: Any, arguments: list[Any], wanted: list[Box | None]) -> list[Any]:
    jaxpr = closed.jaxpr
    read = _parts_read(jaxpr, wanted)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def part(var: Any, box: Box | None) -> Any:
        if box is None:
            return None
        value = var.val if isinstance(var, Literal) else values[var]
        whole = getattr(value, "shape", ()) == box
        return value if whole else jax.lax.slice(value, [0] * len(box), box)

    for step in jaxpr.eqns:
        if step.effects or any(var in read for var in step.outvars):
            needed = list(map(read.get, step.outvars))
            inputs = list(map(part, step.invars, _inputs_read(step, needed)))
            values.update(zip(step.outvars, _apply(step, inputs, needed), strict=True))
    return list(map(part, jaxpr.outvars, wanted))


def _apply(step: Any, inputs: list[Any], wanted: list[Box | None]) -> list[Any]:
    name = step.primitive.name
    params = dict(step.params)
    if _is_opened(step, wanted):
        return _run(params["jaxpr"], inputs, wanted)
    if kernel := _kernel(step):
        return [kernel[0](*inputs)]
    cut = {
        to: value.shape[axis]
        for axes, value in zip(_passing_axes(step), inputs, strict=True)
        for axis, to in axes.items()
        if value.shape[axis] < step.outvars[0].aval.shape[to]
    }
    if cut and (key := "limit_indices" if name == "slice" else _SHAPE_PARAMETERS.get(name)):
        params[key] = tuple(cut.get(axis, size) for axis, size in enumerate(params[key]))
    outputs = step.primitive.bind(*inputs, **step.primitive.get_bind_params(params))
    return outputs if step.primitive.multiple_results else [outputs]
