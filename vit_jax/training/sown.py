"""Losses and logs that a layer adds, by `self.sow("losses", ...)` or `self.sow("logs", ...)`."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from clu.metrics import Average
from flax.traverse_util import flatten_dict

from vit_jax.messages import InputError
from vit_jax.tasks.task import Metrics
from vit_jax.training.state import Flat


def for_each_example(collections: Any, examples: int) -> dict[str, Flat]:
    """Returns the sown losses and logs by name, each with one value for each example."""
    return {
        "losses": _losses(collections.get("losses", {}), examples),
        "logs": _logs(collections.get("logs", {}), examples),
    }


def with_sown(
    metrics: Metrics, sown: dict[str, Flat], mask: jax.Array, reserved: Collection[str]
) -> Metrics:
    """Adds each sown value to the metrics, and each sown loss's mean to the mean loss."""
    metrics = dict(metrics)
    for name, values in sown["logs"].items():
        if name in metrics or name in sown["losses"] or name in reserved:
            raise InputError(f"A layer logs {name}, which is logged already. Rename it.")
        metrics[name] = Average.from_model_output(values, mask)
    for name, values in sown["losses"].items():
        extra = Average.from_model_output(values, mask)
        loss = metrics["loss"]
        # The task's loss may count tokens or pixels, where a sown loss counts examples.
        added = extra.total * loss.count / jnp.maximum(extra.count, 1)
        metrics[name] = extra
        metrics["loss"] = loss.replace(total=loss.total + added)
    return metrics


def _losses(sown: Any, examples: int) -> Flat:
    """Sums the losses of one name over the layers. A single number counts for every example."""
    losses: Flat = {}
    for path, values in flatten_dict(sown).items():
        name = f"{path[-1].removesuffix('_loss')}_loss"
        for value in map(jnp.asarray, jax.tree.leaves(values)):
            if value.shape not in ((), (examples,)):
                raise InputError(
                    f"The sown {name} has the shape {value.shape}. Sow one number, or one for each "
                    f"of the {examples} examples. If nn.scan or nn.vmap stacks the values, sum "
                    "them first."
                )
            losses[name] = losses.get(name, jnp.zeros(examples)) + value.astype(jnp.float32)
    return losses


def _logs(sown: Any, examples: int) -> Flat:
    """Averages the values of one name over the layers, and over all axes but the examples'."""
    layers: dict[str, list[jax.Array]] = {}
    for path, values in flatten_dict(sown).items():
        for leaf in jax.tree.leaves(values):
            value = jnp.asarray(leaf, jnp.float32)
            rows = examples if value.shape[:1] == (examples,) else 1
            means = value.reshape(rows, -1).mean(axis=1)
            layers.setdefault(path[-1], []).append(jnp.broadcast_to(means, examples))
    return {name: jax.lax.stop_gradient(jnp.stack(x).mean(0)) for name, x in layers.items()}
