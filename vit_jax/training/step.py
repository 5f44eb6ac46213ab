"""One training step, as a pure function: forward pass, loss, gradient, update.

state = TrainState.create(model.init(key, images, train=False), optimizer)
batch = {"images": images, "targets": task.targets(labels)}
state, metrics = train_step(state, batch, key, model=model, task=task, optimizer=optimizer)

The parameters are `Flat`: a dict with an array for each layer's kernel, bias or scale.
The same function runs under `jax.jit`, `jax.shard_map` and `jax.pmap`.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import optax

from vit_jax.data.loader import Batch
from vit_jax.tasks.task import Metrics, Task
from vit_jax.training.gradients import (
    make_objective,
    sum_over_devices,
    sum_over_micro_batches,
    update_function,
)
from vit_jax.training.objective import MicroBatch, Objective, Report, StepOptions
from vit_jax.training.state import Flat, TrainState

__all__ = ["TrainState", "total_loss", "train_step"]


def total_loss(
    objective: Objective, params: Flat, micro_batch: MicroBatch
) -> tuple[jax.Array, Report]:
    """Returns the sum of the examples' losses, and a report that has the metrics to log."""
    outputs = objective.forward(params, micro_batch)  # logits = model(images, train=True)
    report = objective.report(outputs)  # task.loss(logits, targets), as a total and a count
    return report.metrics["loss"].total, report


def train_step(
    state: TrainState,
    batch: Batch,
    key: jax.Array,
    *,
    model: nn.Module,
    task: Task,
    optimizer: optax.GradientTransformation,
    **options: Any,
) -> tuple[TrainState, Metrics]:
    """Returns the state after one update, and the batch's metrics. `StepOptions` has the `options`.

    The losses are summed, and divided by the number of examples only at the end. So the update is
    the same however the batch is split into devices and micro-batches.
    """
    objective = make_objective(model, task, state, StepOptions(**options))
    loss_and_gradient = jax.value_and_grad(functools.partial(total_loss, objective), has_aux=True)

    # The random numbers follow from the step's number, so a run repeats and resumes exactly.
    augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))

    def on_one_device(params: Flat, examples: Batch) -> tuple[Flat, Report]:
        images = objective.augment(augment_key, examples)  # Crop, flip and normalise the pixels.
        return sum_over_micro_batches(loss_and_gradient, params, images, dropout_key, objective)

    def mean_gradient(params: Flat) -> tuple[Flat, Report]:
        grads, report = sum_over_devices(on_one_device, params, batch, objective.options)
        return optax.tree.scale(1 / report.metrics["loss"].count, grads), report

    grads, report = mean_gradient(state.params)

    # The optimiser turns the gradient into a change of each parameter.
    update = update_function(optimizer, mean_gradient)
    updates, opt_state = update(grads, state.opt_state, state.params)
    params: Any = optax.apply_updates(state.params, updates)

    next_state = objective.next_state(params, opt_state, report)
    return next_state, objective.logged_metrics(report, grads, updates)
