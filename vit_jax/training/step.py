"""One update, as a pure function. It runs under `jax.jit`, `jax.shard_map` and `jax.pmap`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict

from vit_jax.jobs.job import Batch, Job, Metrics
from vit_jax.parallel.batch_norm import over_real_examples
from vit_jax.parallel.placement import into_passes
from vit_jax.training.state import Flat, TrainState
from vit_jax.training.whole_batch import whole_batch_gradients


def train_step(
    state: TrainState,
    batch: Batch,
    loss_inputs: Any,
    run_key: jax.Array,
    *,
    task: Job,
    optimizer: optax.GradientTransformationExtraArgs,
    passes: int = 1,
    ema_decay: float = 0.0,
    axis_name: str | None = None,
) -> tuple[TrainState, Metrics]:
    """With an `axis_name`, `batch` is one device's share. Give `shard_map` `check_vma=False`.

    Losses are summed, and divided by their count only at the end. So the update is the same
    however the batch is split into devices and passes, and padding counts for nothing.
    """
    augment_key, dropout_key = jax.random.split(jax.random.fold_in(run_key, state.step))
    if axis_name:
        dropout_key = jax.random.fold_in(dropout_key, jax.lax.axis_index(axis_name))
    parts = into_passes(task.augment(augment_key, batch), passes)
    keys = jax.random.split(dropout_key, passes)
    gradients = whole_batch_gradients if getattr(task, "whole_batch", False) else _gradients
    grads, metrics, batch_stats = gradients(task, state, loss_inputs, parts, keys, axis_name)
    if axis_name:
        grads, metrics = jax.lax.psum((grads, metrics), axis_name)
        batch_stats = jax.tree.map(lambda x: _agreed(x, axis_name), batch_stats)
    grads = optax.tree.scale(1 / metrics["loss"].count, grads)

    updates, opt_state = optimizer.update(grads, state.opt_state, state.params, axis_name=axis_name)
    params: Any = optax.apply_updates(state.params, updates)
    state = state.replace(params=params, batch_stats=batch_stats, opt_state=opt_state)
    if state.ema:
        # The decay starts low, or a short run's average would be mostly the random first weights.
        decay = jnp.minimum(ema_decay, (1 + state.step) / (10 + state.step))
        state = state.replace(
            ema=optax.incremental_update(params | batch_stats, state.ema, 1 - decay)
        )
    return state.replace(step=state.step + 1), metrics


def _agreed(statistic: jax.Array, axis_name: str) -> jax.Array:
    """BatchNorm's statistics agree already. Those of other layers would drift apart."""
    inexact = jnp.issubdtype(statistic.dtype, jnp.inexact)
    return (jax.lax.pmean if inexact else jax.lax.pmax)(statistic, axis_name)


def _gradients(
    job: Job, state: TrainState, inputs: Any, parts: Batch, keys: jax.Array, axis_name: str | None
) -> tuple[Flat, Metrics, Flat]:
    """This device's summed gradients and metrics, and the new statistics, one pass at a time."""

    def summed_loss(params: Flat, stats: Flat, part: Batch, key: jax.Array) -> tuple[Any, Any]:
        variables = state.for_loss(params, stats)
        with over_real_examples(part.get("real"), axis_name):
            metrics, updated = job.loss(variables, inputs, part, key)
        return metrics["loss"].total, (metrics, flatten_dict(updated, sep="/"))

    def one_pass(carry: tuple[Flat, Flat], each: Any) -> tuple[tuple[Flat, Flat], Metrics]:
        total, stats = carry
        grads, (metrics, stats) = jax.grad(summed_loss, has_aux=True)(state.params, stats, *each)
        return (optax.tree.add(total, grads), stats), metrics

    nothing = optax.tree.zeros_like(state.params)
    (grads, stats), metrics = jax.lax.scan(one_pass, (nothing, state.batch_stats), (parts, keys))
    return grads, jax.tree.map(jnp.sum, metrics), stats
