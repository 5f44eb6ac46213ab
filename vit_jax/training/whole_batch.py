"""Gradients of a loss that compares examples, and so must see those of every pass and device.

The passes keep only their outputs, and are computed again for the gradient (Gao et al. 2021,
arXiv:2101.06983). So the memory is one pass's, at the price of one more forward pass.
"""

from typing import Any

import jax
from flax.traverse_util import flatten_dict

from vit_jax.jobs.job import Batch, Job, Metrics
from vit_jax.parallel.batch_norm import over_real_examples
from vit_jax.parallel.placement import out_of_passes
from vit_jax.training.state import Flat, TrainState


def whole_batch_gradients(
    job: Job, state: TrainState, inputs: Any, parts: Batch, keys: jax.Array, axis_name: str | None
) -> tuple[Flat, Metrics, Flat]:
    """Summed over the devices, the gradients and metrics are those of the whole batch."""

    def summed_loss(params: Flat) -> tuple[jax.Array, tuple[Metrics, Flat]]:
        def one_pass(stats: Flat, each: Any) -> tuple[Flat, Any]:
            part, key = each
            variables = state.for_loss(params, stats)
            with over_real_examples(part["real"], axis_name):
                outputs, losses, updated = job.forward(variables, inputs, part, key)
            labels = {name: part[name] for name in ("targets", "real")}
            return flatten_dict(updated, sep="/"), (outputs, losses, labels)

        again = jax.checkpoint(one_pass, prevent_cse=False) if len(keys) > 1 else one_pass
        stats, rows = jax.lax.scan(again, state.batch_stats, (parts, keys))
        rows = out_of_passes(rows)
        if axis_name:
            rows = jax.lax.all_gather(rows, axis_name, tiled=True)
        metrics = _of_real_rows(job, rows)
        if axis_name:  # Every device has the same loss, so only the first one's counts.
            metrics = jax.tree.map(lambda x: x * (jax.lax.axis_index(axis_name) == 0), metrics)
        return metrics["loss"].total, (metrics, stats)

    grads, (metrics, stats) = jax.grad(summed_loss, has_aux=True)(state.params)
    return grads, metrics, stats


def _of_real_rows(job: Job, rows: Any) -> Metrics:
    """The loss never sees padding, which comes last. An epoch's batches have at most two sizes."""

    def of_first(count: int) -> Metrics:
        outputs, losses, batch = jax.tree.map(lambda x: x[:count], rows)
        return job.with_losses(job.metrics(outputs, batch), losses, batch)

    small, large = job.sampler.smallest_batch, job.sampler.largest_batch
    if small == large:
        return of_first(large)
    is_large = rows[2]["real"].sum() == large
    return jax.lax.cond(is_large, lambda: of_first(large), lambda: of_first(small))
