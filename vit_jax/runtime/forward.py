"""Runs a function of (weights, inputs) over any number of examples, in a few fixed shapes."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from vit_jax.data.loader import read_batches
from vit_jax.messages import progress_bar
from vit_jax.runtime.kernels.unread import without_unread
from vit_jax.runtime.placement import (
    AXIS,
    Placement,
    explain_out_of_memory,
    join_micro_batches,
    split_micro_batches,
)
from vit_jax.runtime.startup import compiler_options

Read = Callable[[np.ndarray], Any]  # From rows to their inputs.

MAX_MICRO_BATCHES = 8
OUT_OF_MEMORY = (
    "Out of device memory ({cause}). Take fewer examples at once: lower --batch-size (from Python, "
    "batch_size=), or in training set runtime.micro_batch."
)


class Forward:
    def __init__(self, function: Callable[[Any, Any], jax.Array], placement: Placement) -> None:
        self.function = function
        self.placement = placement
        self._sizes: dict[Any, int] = {}

        def run(weights: Any, inputs: Any) -> jax.Array:
            if placement.layers.skip_unread:
                return without_unread(lambda: function(weights, inputs))
            return function(weights, inputs)

        def in_micro_batches(weights: Any, inputs: Any, micro_batches: int, used: Any = 1) -> Any:
            def on_one_device(weights: Any, inputs: Any) -> jax.Array:
                with placement.layers.applied():
                    parts = split_micro_batches(inputs, micro_batches)
                    count = used if micro_batches > 1 else 1  # A GPU would stop to read `used`.
                    return join_micro_batches(_map_first(count, run, weights, parts))

            # Left to the compiler, every device might repeat a loop over all the examples.
            split = PartitionSpec(AXIS)
            specs: Any = {"in_specs": (PartitionSpec(), split), "out_specs": split}
            on_all = jax.shard_map(on_one_device, mesh=placement.mesh, check_vma=False, **specs)
            return on_all(weights, inputs)

        options: Any = {"static_argnums": 2, "compiler_options": compiler_options()}
        self._run = jax.jit(in_micro_batches, out_shardings=placement.replicated, **options)

    def batch_size(self, weights: Any, read: Read) -> int:
        """Returns the user's choice, or what suits a CPU's caches or an accelerator's memory."""
        placement = self.placement
        if placement.batch_size:
            return placement.batch_size
        if placement.micro_batch:
            return placement.mesh.size * placement.micro_batch * MAX_MICRO_BATCHES
        from vit_jax.runtime.accelerator_batch import examples_that_fit

        example = read(np.zeros(1, int))
        shapes = tuple(x.shape for x in jax.tree.leaves(example))
        if shapes not in self._sizes:
            self._sizes[shapes] = examples_that_fit(self.function, weights, example, placement)
        return placement.mesh.size * self._sizes[shapes]

    def __call__(self, weights: Any, read: Read, count: int, **options: Any) -> np.ndarray:
        """Returns the function's output for each of the rows 0 to `count`, which `read` gives."""
        return np.concatenate(list(self.batches(weights, read, count, **options)))

    def batches(
        self,
        weights: Any,
        read: Read,
        count: int,
        *,
        streamed: bool = False,
        title: str | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields the outputs a batch at a time, so that they need not fit in memory together."""
        placement = self.placement
        size = self.batch_size(weights, read)
        next_power_of_two = 1 << (count - 1).bit_length()  # Few sizes mean few compilations.
        if placement.micro_batches_for(next_power_of_two + 1) == 1:  # Less than a micro-batch.
            size = min(size, next_power_of_two)
        micro_batches = placement.micro_batches_for(size)
        indices = placement.local_indices(size, micro_batches)
        in_micro_batch = len(indices) * jax.process_count() // micro_batches  # On all devices.
        starts = range(0, count, size)

        def used(start: int) -> int:
            """Counts the micro-batches that a batch fills. Only those are computed."""
            return math.ceil(min(size, count - start) / in_micro_batch)

        def padded(start: int) -> Any:
            wanted = start + indices // micro_batches * used(start) + indices % micro_batches
            rows, copies = np.unique(np.minimum(wanted, count - 1), return_inverse=True)
            return jax.tree.map(lambda x: x[copies], read(rows))

        def launch() -> Iterator[jax.Array]:
            batches = read_batches(padded, starts, streamed=streamed)
            for start, inputs in zip(starts, batches, strict=True):
                yield self._run(weights, placement.put_batch(inputs), micro_batches, used(start))

        options = {"desc": title, "disable": not title, "leave": False, "delay": 3}
        launched = progress_bar(launch(), total=len(starts), unit=" batches", **options)
        with explain_out_of_memory(OUT_OF_MEMORY):
            # An output is fetched one batch late, so the devices work while the next is read.
            late = itertools.pairwise(itertools.chain(launched, [None]))
            for start, (output, _) in zip(starts, late, strict=True):
                rows = np.asarray(output)
                is_used = np.arange(len(rows)) % micro_batches < used(start)
                yield rows[is_used][: min(size, count - start)]


def _map_first(count: Any, function: Callable[..., jax.Array], weights: Any, parts: Any) -> Any:
    """Like `jax.lax.map`, for only the first `count` parts. Every count runs the same program."""
    on_part = jax.jit(lambda number: function(weights, jax.tree.map(lambda x: x[number], parts)))
    one = on_part.eval_shape(np.int32(0))  # The loop below reuses this trace.
    empty = jax.numpy.zeros((len(jax.tree.leaves(parts)[0]), *one.shape), one.dtype)
    return jax.lax.fori_loop(np.int32(0), count, lambda n, x: x.at[n].set(on_part(n)), empty)
