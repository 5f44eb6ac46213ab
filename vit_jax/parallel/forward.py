"""Runs a function of (weights, inputs) over any number of examples, in a few fixed shapes."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from vit_jax.data.batches import read_batches
from vit_jax.messages import progress_bar
from vit_jax.parallel.placement import Placement, into_passes, out_of_passes

ACCELERATOR_BATCH = 64  # For each device, unless the placement has a micro-batch.
MAX_PASSES = 8


class Forward:
    def __init__(self, function: Callable[[Any, Any], jax.Array], placement: Placement) -> None:
        self.placement = placement
        passes = MAX_PASSES if placement.micro_batch else 1
        self.batch_size = (
            placement.mesh.size * (placement.micro_batch or ACCELERATOR_BATCH) * passes
        )

        def in_passes(weights: Any, inputs: Any, passes: int) -> jax.Array:
            with placement.layers.applied():
                outputs = jax.lax.map(lambda x: function(weights, x), into_passes(inputs, passes))
            return out_of_passes(outputs)

        self._run = jax.jit(in_passes, static_argnums=2, out_shardings=placement.replicated)

    def __call__(
        self,
        weights: Any,
        read: Callable[[np.ndarray], Any],
        count: int,
        *,
        streamed: bool = False,
        title: str | None = None,
    ) -> np.ndarray:
        """The outputs for `read(rows)`, over rows 0 to `count`. Each is there exactly once."""
        size = min(self.batch_size, 1 << (count - 1).bit_length())
        passes = self.placement.passes_for(size)
        places = self.placement.local_places(size, passes)
        starts = range(0, count, size)

        def padded(start: int) -> Any:
            rows, copies = np.unique(np.minimum(start + places, count - 1), return_inverse=True)
            return jax.tree.map(lambda x: x[copies], read(rows))

        def launch() -> Iterator[jax.Array]:
            for inputs in read_batches(padded, starts, streamed=streamed):
                yield self._run(weights, self.placement.put_batch(inputs), passes)

        outputs: list[Any] = []
        options = {"desc": title, "disable": not title, "leave": False, "delay": 3}
        for output in progress_bar(launch(), total=len(starts), unit=" batches", **options):
            if outputs:  # Fetched one batch late, so that the devices work while the next is read.
                outputs[-1] = np.asarray(outputs[-1])
            outputs.append(output)
        return np.concatenate([np.asarray(output)[:size] for output in outputs])[:count]
