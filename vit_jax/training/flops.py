"""The compute of a run: what its losses and gradients need, with every token."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vit_jax import registry
from vit_jax.data.loader import Batch
from vit_jax.runtime.jaxprs import depends_on_values, needed, product_flops
from vit_jax.training.objective import MicroBatch, Objective, StepOptions
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.state import TrainState
from vit_jax.training.step import total_loss


def flop_counter(
    experiment: PreparedExperiment, get_state: Callable[[], TrainState]
) -> Callable[[int, int], float]:
    """Returns a function from the steps taken, and those that were planned, to their FLOPs.

    `get_state` is called only if the cost depends on the values of the weights.
    """
    loader = experiment.loader
    sampler = loader.sampler
    gradients = 1
    if experiment.config.optimizer.name not in registry.OPTIMIZERS:
        from vit_jax.training.other_optimizers import gradients_per_step

        gradients = gradients_per_step(experiment.step.optimizer, experiment.step.shapes)
    # Where batches are grouped by their examples' length, one example of each length is counted.
    lengths = sampler.labels if sampler.group else np.zeros(len(sampler.labels))
    _, firsts, counts = np.unique(lengths, return_index=True, return_counts=True)
    rows = sampler.largest_batch if experiment.task.whole_batch else 2
    before_training = experiment.model.flops_before_training()

    @functools.cache
    def per_example(size: Any) -> float:
        batches = (loader.sample(np.full(rows, first)) | {"size": size} for first in firsts)
        each = [_batch_flops(experiment, get_state, batch) / rows for batch in batches]
        return gradients * float(np.average(each, weights=counts))

    def count(steps: int, planned: int) -> float:
        starts = dataclasses.replace(loader, planned_steps=planned).first_steps()
        examples = np.diff([sampler.examples_in(min(n, steps)) for n in (*starts, steps)]).tolist()
        sizes: Any = loader.sizes or [None]
        at_each_size = zip(sizes, examples, strict=True)
        return before_training + sum(per_example(size) * n for size, n in at_each_size)

    return count


def _batch_flops(
    experiment: PreparedExperiment, get_state: Callable[[], TrainState], batch: Batch
) -> float:
    def augmented(batch: Batch) -> Batch:
        inputs = experiment.augment(jax.random.key(0), batch) if experiment.augment else batch
        return inputs | {"example_mask": batch["example_mask"]}

    def gradient(state: TrainState, constants: Any, examples: Batch, key: jax.Array) -> Any:
        options = StepOptions(helper=experiment.helper, constants=constants)
        objective = Objective(experiment.model.trained_part, experiment.objective, state, options)
        loss_and_gradient = jax.value_and_grad(total_loss, argnums=1, has_aux=True)
        return loss_and_gradient(
            objective, state.params, MicroBatch(examples, key, state.batch_stats)
        )

    shapes = (experiment.step.shapes, experiment.constants, jax.eval_shape(augmented, batch))
    traced = needed(jax.make_jaxpr(gradient)(*shapes, jax.random.key(0)))
    if not depends_on_values(traced):
        return product_flops(traced)
    from vit_jax.runtime.measured_flops import mean_flops

    return mean_flops(traced, (get_state(), experiment.constants, jax.jit(augmented)(batch)))
