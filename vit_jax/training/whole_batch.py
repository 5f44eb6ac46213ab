"""The objective of a loss that compares examples, and so must see those of every device.

The micro-batches keep only their outputs, and are computed again for the gradient (Gao et al. 2021,
arXiv:2101.06983). So the memory is that of one micro-batch, at the price of one more forward pass.
"""

from typing import Any

import jax

from vit_jax.runtime.placement import join_micro_batches, split_micro_batches
from vit_jax.tasks.task import Metrics
from vit_jax.training.objective import MicroBatch, Objective, Outputs, Report
from vit_jax.training.state import Flat


class WholeBatchObjective(Objective):
    def forward(self, params: Flat, micro_batch: MicroBatch) -> Outputs:
        """Takes all of one device's examples, and returns the outputs for those of all devices."""
        count = self.options.micro_batches

        def one_part(batch_stats: Flat, inputs: Any) -> tuple[Flat, Any]:
            part, key = inputs
            outputs = Objective.forward(self, params, MicroBatch(part, key, batch_stats))
            kept = {name: part[name] for name in ("targets", "example_mask")}
            return outputs.batch_stats, (outputs.values, outputs.sown, kept)

        recomputed = jax.checkpoint(one_part, prevent_cse=False) if count > 1 else one_part
        parts = split_micro_batches(micro_batch.examples, count)
        keys = jax.random.split(micro_batch.key, count)
        batch_stats, rows = jax.lax.scan(recomputed, micro_batch.batch_stats, (parts, keys))
        rows = join_micro_batches(rows)
        if self.options.axis_name:
            rows = jax.lax.all_gather(rows, self.options.axis_name, tiled=True)
        values, sown, examples = rows
        return Outputs(values, sown, examples, batch_stats)

    def report(self, outputs: Outputs) -> Report:
        metrics = self._without_padding(outputs)
        if self.options.axis_name:  # All devices have the same loss, so only the first counts.
            is_first = jax.lax.axis_index(self.options.axis_name) == 0
            metrics = jax.tree.map(lambda x: x * is_first, metrics)
        return Report(metrics, outputs.batch_stats)

    def _without_padding(self, outputs: Outputs) -> Metrics:
        """Computes the metrics without the padding. Batches have two sizes at most."""

        def of_first(count: int) -> Metrics:
            first = jax.tree.map(lambda x: x[:count], outputs._replace(batch_stats={}))
            return Objective.report(self, first).metrics

        mask = outputs.examples["example_mask"]
        small, large = self.options.batch_sizes or (len(mask), len(mask))
        if small == large:
            return of_first(large)
        return jax.lax.cond(mask.sum() == large, lambda: of_first(large), lambda: of_first(small))
