"""Adds an objective's gradient up over a device's micro-batches, and then over the devices."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from vit_jax.data.loader import Batch
from vit_jax.messages import InputError
from vit_jax.runtime.placement import split_micro_batches
from vit_jax.tasks.task import Metrics, Task
from vit_jax.training.objective import MicroBatch, Objective, Report, StepOptions
from vit_jax.training.state import Flat, TrainState

LossAndGradient = Callable[[Flat, MicroBatch], tuple[tuple[jax.Array, Report], Flat]]


def make_objective(
    model: nn.Module, task: Task, state: TrainState, options: StepOptions
) -> Objective:
    """Checks the options, and returns the kind of objective that the task needs."""
    if options.ema_decay and not state.ema:
        raise InputError("ema_decay needs a state from TrainState.create(..., ema=True).")
    if task.whole_batch:
        from vit_jax.training.whole_batch import WholeBatchObjective

        return WholeBatchObjective(model, task, state, options)
    return Objective(model, task, state, options)


def sum_over_micro_batches(
    loss_and_gradient: LossAndGradient,
    params: Flat,
    examples: Batch,
    key: jax.Array,
    objective: Objective,
) -> tuple[Flat, Report]:
    """Returns the sums of one device's gradients and metrics. Only one micro-batch is in memory."""
    count = objective.options.micro_batches
    if len(examples["targets"]) % count:
        raise InputError(f"micro_batches={count} must divide the batch. Pad it.")
    if axis_name := objective.options.axis_name:
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))  # Dropout differs by device.
    first_stats = objective.state.batch_stats
    if objective.task.whole_batch:  # Such an objective goes through the micro-batches itself.
        (_, report), grads = loss_and_gradient(params, MicroBatch(examples, key, first_stats))
        return grads, report

    def add_one(carry: tuple[Flat, Flat], inputs: Any) -> tuple[tuple[Flat, Flat], Metrics]:
        total, batch_stats = carry
        part, part_key = inputs
        (_, report), grads = loss_and_gradient(params, MicroBatch(part, part_key, batch_stats))
        return (optax.tree.add(total, grads), report.batch_stats), report.metrics

    inputs = (split_micro_batches(examples, count), jax.random.split(key, count))
    start = (optax.tree.zeros_like(params), first_stats)
    (grads, batch_stats), metrics = jax.lax.scan(add_one, start, inputs)
    return grads, Report(jax.tree.map(lambda x: x.sum(axis=0), metrics), batch_stats)


def sum_over_devices(
    on_one_device: Callable[[Flat, Batch], tuple[Flat, Report]],
    params: Flat,
    batch: Batch,
    options: StepOptions,
) -> tuple[Flat, Report]:
    """Returns the sums of the whole batch's gradients and metrics."""
    axis_name = options.axis_name

    def summed(params: Flat, examples: Batch) -> tuple[Flat, Report]:
        grads, report = on_one_device(params, examples)
        if not axis_name:
            return grads, report
        grads, metrics = jax.lax.psum((grads, report.metrics), axis_name)
        batch_stats = jax.tree.map(lambda x: _same_on_all(x, axis_name), report.batch_stats)
        return grads, Report(metrics, batch_stats)

    if not options.mesh:
        return summed(params, batch)
    # Each device gets its part of the batch and the whole weights, which are gathered once.
    # Left to itself, the compiler may keep the weights sharded and exchange activations.
    whole = PartitionSpec()
    in_specs = (whole, PartitionSpec(axis_name))
    on_all_devices = jax.shard_map(
        summed, mesh=options.mesh, in_specs=in_specs, out_specs=whole, check_vma=False
    )
    return on_all_devices(params, batch)


def update_function(
    optimizer: optax.GradientTransformation, mean_gradient: Callable[[Flat], tuple[Flat, Report]]
) -> Callable[..., Any]:
    """Returns `optimizer.update`, which may ask for the gradient at other weights, as SAM does."""
    update = optax.with_extra_args_support(optimizer).update
    return functools.partial(update, grad_fn=lambda params, *_: mean_gradient(params)[0])


def _same_on_all(statistic: jax.Array, axis_name: str) -> jax.Array:
    """Gives every device one value of a layer's statistic, so that their copies stay equal."""
    if jnp.issubdtype(statistic.dtype, jnp.inexact):
        return jax.lax.pmean(statistic, axis_name)
    return jax.lax.pmax(statistic, axis_name)
