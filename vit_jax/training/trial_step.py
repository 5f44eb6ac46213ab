"""Runs a step on shapes alone, so that a fault in the user's own code shows before any work."""

import functools

import jax
import numpy as np

from vit_jax.training.compiled import CompiledStep


def try_on_shapes(step: CompiledStep) -> None:
    experiment = step.experiment
    rows = experiment.loader.sampler.largest_batch
    sample = experiment.loader.sample(np.zeros(1, int))
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jax.typeof(x).dtype), sample
    )
    function = functools.partial(step.function, optimizer=step.optimizer.transformation())
    jax.eval_shape(function, step.shapes, batch, jax.random.key(0), constants=experiment.constants)
