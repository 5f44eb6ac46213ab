"""Training on the examples that still teach something (Jiang et al. 2019, arXiv:1910.00762).

Late in a run, most images are right already: they cost a whole step, and give next to no gradient.
So several candidates stand for each place in a batch, and the one that had the highest loss when it
was last trained on gets it. Those losses come with training, so choosing needs no pass of its own.

With two candidates, the hardest image is trained on twice in an epoch, and the median one once. An
easy image comes back when the others' losses have fallen below its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from clu.metrics import Average

from vit_jax.data.loader import Batch
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.task import Metrics

UNSEEN = 1e6  # As a loss, it puts an image that was never trained on before every other.


class HardExamples(Classification):
    """Remembers each training image's last loss, and how often it was trained on."""

    examples: int

    def initial_state(self) -> dict[str, Any]:
        return {
            "last_loss": jnp.full(self.examples, UNSEEN, jnp.float32),
            "visits": jnp.zeros(self.examples, jnp.int32),
        }

    def metrics(self, outputs: Any, batch: dict[str, Any]) -> Metrics:
        mask, losses = batch["example_mask"], self.loss(outputs, batch["targets"])["loss"]

        def by_row(values: Any) -> Average:
            table = jnp.zeros(self.examples).at[batch["row"]].add(jnp.where(mask, values, 0.0))
            return Average(table, mask.sum())

        return super().metrics(outputs, batch) | {"last_loss": by_row(losses), "visits": by_row(1)}

    def next_state(self, state: dict[str, Any], means: dict[str, jax.Array]) -> dict[str, Any]:
        seen = means["visits"] > 0  # It is each image's share of the batch.
        losses = means["last_loss"] / jnp.where(seen, means["visits"], 1)
        return {
            "last_loss": jnp.where(seen, losses, state["last_loss"]),
            "visits": state["visits"] + seen,
        }


def views_of_hardest(
    views: Callable[[jax.Array, Batch], Batch], key: jax.Array, batch: Batch
) -> Batch:
    """Gives each place to its hardest candidate, and then makes the usual views of the batch."""
    if rivals := batch.get("rivals"):  # A sample for a check has none.
        state, own = batch["state"], {name: batch[name] for name in rivals[0]}
        each = jax.tree.map(lambda *x: jnp.stack(x), own, *rivals)  # [candidates, batch, ...]
        winners = state["last_loss"][each["row"]].argmax(axis=0)
        batch = batch | jax.tree.map(lambda x: x[winners, jnp.arange(len(winners))], each)
        batch["visits"] = batch["row"] + state["visits"][batch["row"]]  # Flips alternate by these.
    return views(key, batch) | {"row": batch["row"]}
