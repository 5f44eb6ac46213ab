"""How many examples an accelerator takes at once in inference."""

import math
from collections.abc import Callable
from typing import Any

import jax

from vit_jax.runtime.jaxprs import float_arrays
from vit_jax.runtime.placement import Placement

ACCELERATOR_BATCH = 64  # The most examples for each device, unless the placement has a micro-batch.
ACTIVATION_BYTES = 2**31  # What a batch's activations may take on each device.
LIVE_ARRAYS = 3  # About so many arrays of the largest size are alive at once.


def examples_that_fit(
    function: Callable[[Any, Any], Any], weights: Any, example: Any, placement: Placement
) -> int:
    """Traces `function(weights, inputs)` with one example and with two, and compares the sizes."""
    pair = jax.tree.map(lambda x: x[[0, 0]], example)
    with placement.layers.applied():
        with_one = _array_sizes(jax.make_jaxpr(function)(weights, example))
        with_two = _array_sizes(jax.make_jaxpr(function)(weights, pair))
    # The sizes that are in both traces are those of weights.
    bytes_per_example = max(with_one ^ with_two, default=2) // 2
    memory = placement.mesh.local_devices[0].memory_stats() or {}
    room = min(ACTIVATION_BYTES, memory.get("bytes_limit", math.inf) / 4)
    fitting = int(room / LIVE_ARRAYS / max(bytes_per_example, 1))
    return min(max(fitting, 1), ACCELERATOR_BATCH)


def _array_sizes(jaxpr: Any) -> set[int]:
    return {x.size * x.dtype.itemsize for x in float_arrays(jaxpr)}
