"""Agreement between the processes of a run on many hosts. With one process it does nothing."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.messages import InputError, RunError


def is_primary() -> bool:
    """Says whether this is the first process, which is the only one that uses the workdir."""
    return jax.process_index() == 0


def on_primary(action: Callable[[], Any]) -> Any:
    """Runs `action` on the primary. Every host gets its result (JSON only), or its error."""
    if jax.process_count() == 1:
        return action()
    outcome: dict[str, Any] = {}
    try:
        outcome["result"] = action() if is_primary() else None
    except (InputError, RunError) as error:
        outcome[type(error).__name__] = str(error)
    except OSError as error:
        outcome[RunError.__name__] = f"On the first host: {error}"
    data = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    size = int(from_primary(np.int32(len(data))))
    outcome = json.loads(from_primary(np.resize(data, size)).astype(np.uint8).tobytes())
    for kind in (InputError, RunError):
        if kind.__name__ in outcome:
            raise kind(outcome[kind.__name__])
    return outcome["result"]


def from_primary(arrays: Any) -> Any:
    """Broadcasts the first process's arrays. The others pass arrays of the same shapes."""
    return arrays if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(arrays)


def largest(value: int) -> int:
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def to_host(array: jax.Array) -> np.ndarray:
    """The whole array in NumPy, wherever its slices are."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
