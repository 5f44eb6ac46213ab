"""`train.candidates`: training on examples that still teach (Jiang et al. 2019, arXiv:1910.00762).

Late in a run, most images are right already: they cost a whole step, and give next to no gradient.
So several candidates stand for each row of a batch, and the one that had the highest loss when it
was last trained on gets it. Those losses come with training, so choosing needs no pass of its own.

With two candidates, the hardest image is trained on twice in an epoch, and the median one once. An
easy image comes back when the others' losses have fallen below its own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vit_jax.config.keys import changed
from vit_jax.data.loader import Batch, Loader
from vit_jax.messages import InputError
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.task import Metrics
from vit_jax.training.experiment import Experiment

UNSEEN = 1e6  # This loss puts an image that was never trained on ahead of every other.


class HardExamples(Classification):
    """Remembers each training image's last loss, and how often it was trained on."""

    examples: int

    def initial_state(self) -> dict[str, Any]:
        return {
            "last_loss": jnp.full(self.examples, UNSEEN, jnp.float32),
            "visits": jnp.zeros(self.examples, jnp.int32),
        }

    def metrics(self, outputs: Any, batch: dict[str, Any]) -> Metrics:
        mask = batch["example_mask"]
        losses = self.loss(outputs, batch["targets"])["loss"]

        def by_row(values: Any) -> Average:
            table = jnp.zeros(self.examples).at[batch["row"]].add(jnp.where(mask, values, 0.0))
            return Average(table, mask.sum())

        return super().metrics(outputs, batch) | {"last_loss": by_row(losses), "visits": by_row(1)}

    def next_state(self, state: dict[str, Any], means: dict[str, jax.Array]) -> dict[str, Any]:
        seen = means["visits"] > 0  # The mean is the fraction of the batch that an image took.
        losses = means["last_loss"] / jnp.where(seen, means["visits"], 1)
        return {
            "last_loss": jnp.where(seen, losses, state["last_loss"]),
            "visits": state["visits"] + seen,
        }


def views_of_hardest(
    views: Callable[[jax.Array, Batch], Batch], key: jax.Array, batch: Batch
) -> Batch:
    """Gives each row to its hardest candidate, and then makes the usual views of the batch."""
    if rivals := batch.get("rivals"):  # A sample for a check has none.
        state = batch["state"]
        own = {name: batch[name] for name in rivals[0]}
        each = jax.tree.map(lambda *x: jnp.stack(x), own, *rivals)  # [candidates, batch, ...]
        winners = state["last_loss"][each["row"]].argmax(axis=0)
        batch = batch | jax.tree.map(lambda x: x[winners, jnp.arange(len(winners))], each)
        batch["visits"] = batch["row"] + state["visits"][batch["row"]]  # Flips alternate by these.
    return views(key, batch) | {"row": batch["row"]}


def draw_candidates(count: int, loader: Loader, step: int, indices: np.ndarray) -> Batch:
    """Returns the first of so many batches, with the others as its `rivals`."""
    batch, *rivals = (loader.draw(step * count + number, indices) for number in range(count))
    return batch | {"rivals": rivals}


def with_hard_examples(experiment: Experiment) -> Experiment:
    config = experiment.config
    unfit = changed(config, "teacher", "augment.mixup", "augment.cutmix", "transfer.method")
    if unfit or config.task != "classification" or not experiment.augment:
        raise InputError(
            "train.candidates needs each image's own loss, so it only works in plain "
            "classification. Set it to 1"
            + (f", or leave out {', '.join(unfit)}." if unfit else ".")
        )
    draw = functools.partial(draw_candidates, config.train.candidates)
    return dataclasses.replace(
        experiment,
        loader=dataclasses.replace(experiment.loader, draw_with=draw),
        objective=HardExamples(**vars(experiment.task), examples=len(experiment.loader.split)),
        augment=functools.partial(views_of_hardest, experiment.augment),
    )
