"""Compute, counted as published figures count it: the matrix products and convolutions."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from vit_jax.config import resolve
from vit_jax.data.loader import Batch
from vit_jax.inference.image_runner import pick_head_inputs, picked
from vit_jax.messages import InputError
from vit_jax.runtime import hosts
from vit_jax.runtime.jaxprs import equations, inner_jaxprs
from vit_jax.training.optimizer import gradients_per_step
from vit_jax.training.step import Loss, TrainState

if TYPE_CHECKING:
    from vit_jax.training.experiment import Experiment

DRAWS = 8  # Where the cost depends on the values, it is the mean over so many dropout keys.


def training_flops(experiment: "Experiment", state: TrainState, steps: int, planned: int) -> float:
    """What the losses and gradients of the first so many steps needed, with every token."""
    return _counter(experiment, lambda: state)(steps, planned)


def steps_within(budget: float, experiment: "Experiment", planned: int = 0) -> int:
    """Gives the length of the longest run that needs no more FLOPs than this, for any seed.

    `planned` is its length before --extend, which leaves each resolution where it was.
    """
    first = experiment.with_config(resolve(experiment.config, {"seed": 0}))
    count = _counter(first, first.step.initial_state)
    if (least := count(1, 1)) > budget:
        raise InputError(
            f"train.tflop={budget / 1e12:g} is less than one step, which takes {least / 1e12:.3g}."
        )
    return bisect.bisect(
        range(1, 2**31 + 1), budget, key=lambda steps: count(steps, planned or steps)
    )


def _counter(
    experiment: "Experiment", state: Callable[[], TrainState]
) -> Callable[[int, int], float]:
    """Gives a function from the steps taken, and those that were planned, to their FLOPs."""
    loader, step = experiment.loader, experiment.step
    sampler, passes = loader.sampler, gradients_per_step(step.optimizer, step.shapes)
    # Sentences are counted with their padding, as if no batch held two padded lengths.
    kinds = sampler.labels if sampler.group else np.zeros(len(sampler.labels))
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
    rows = sampler.largest_batch if experiment.task.whole_batch else 2

    @functools.cache
    def per_example(size: Any) -> float:
        batches = (loader.sample(np.full(rows, first)) | {"size": size} for first in firsts)
        each = [_step_flops(experiment, state, batch) / rows for batch in batches]
        return passes * float(np.average(each, weights=counts))

    features = 0
    if probe := experiment.model.probe:  # Each image met the backbone once, for its features.
        split, backbone = probe.splits["train"], probe.splits["train"].backbone
        forward = picked(backbone.module, backbone.preprocessing, pick_head_inputs)
        variables = unflatten_dict(backbone.weights, sep="/")
        traced = jax.make_jaxpr(forward)(variables, split.images.pixels(np.zeros(1, int)))
        features = product_flops(needed(traced)) * len(split)

    def count(steps: int, planned: int) -> float:
        starts = dataclasses.replace(loader, planned_steps=planned).first_steps()
        seen = np.diff([sampler.examples_in(min(n, steps)) for n in (*starts, steps)]).tolist()
        sizes: Any = loader.sizes or [None]
        return features + sum(per_example(x) * n for x, n in zip(sizes, seen, strict=True))

    return count


def _step_flops(experiment: "Experiment", state: Callable[[], TrainState], batch: Batch) -> float:
    """It asks for the state's values only if the cost depends on them."""
    options, shapes = experiment.step.function.keywords, experiment.step.shapes

    def views(batch: Batch) -> Batch:
        augment, mask = options["augment"], batch["example_mask"]
        return (augment(jax.random.key(0), batch) if augment else batch) | {"example_mask": mask}

    def gradients(state: TrainState, constants: Any, batch: Batch, key: jax.Array) -> Any:
        loss = Loss(options["model"], options["task"], state, None, options["helper"], constants)
        return jax.value_and_grad(loss.total, has_aux=True)(
            state.params, state.batch_stats, batch, key
        )

    constants = experiment.step.constants
    traced = needed(
        jax.make_jaxpr(gradients)(
            shapes, constants, jax.eval_shape(views, batch), jax.random.key(0)
        )
    )
    if not depends_on_values(traced):
        return product_flops(traced)
    inputs = state(), constants
    stored = [hosts.to_host(x) if isinstance(x, jax.Array) else x for x in jax.tree.leaves(inputs)]
    arrays = [*stored, *jax.tree.leaves(jax.jit(views)(batch))]
    return float(
        np.mean([measured_flops(traced, [*arrays, jax.random.key(n)])[1] for n in range(DRAWS)])
    )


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
