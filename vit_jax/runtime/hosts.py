"""Agreement between the processes of a run on many hosts. With one process it does nothing."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.messages import Diverged, InputError, RunError


def is_primary() -> bool:
    """Says whether this is the first process, which is the one that manages the workdir."""
    return jax.process_index() == 0


def on_primary(action: Callable[[], Any]) -> Any:
    """Runs `action` on the primary. Every host gets its result (JSON only), or its error."""
    if jax.process_count() == 1:
        return action()
    data = np.frombuffer(_outcome(action if is_primary() else lambda: None), np.uint8)
    size = int(from_primary(np.int32(len(data))))
    return _result(from_primary(np.resize(data, size)).astype(np.uint8).tobytes())


def on_all(action: Callable[[], Any]) -> list[Any]:
    """Runs `action` on every host. Each gets all the results (JSON only), or the first error."""
    if jax.process_count() == 1:
        return [action()]
    return [_result(data) for data in from_all(_outcome(action))]


_ERRORS = (Diverged, InputError, RunError)


def _outcome(action: Callable[[], Any]) -> bytes:
    try:
        outcome = {"result": action()}
    except _ERRORS as error:
        outcome = {next(x for x in _ERRORS if isinstance(error, x)).__name__: str(error)}
    except OSError as error:
        outcome = {RunError.__name__: f"On host {jax.process_index()}: {error}"}
    return json.dumps(outcome).encode()


def _result(data: bytes) -> Any:
    outcome = json.loads(data)
    for kind in _ERRORS:
        if kind.__name__ in outcome:
            raise kind(outcome[kind.__name__])
    return outcome["result"]


def from_all(data: bytes) -> list[bytes]:
    """Gives every host's bytes, in the hosts' order."""
    if jax.process_count() == 1:
        return [data]
    sizes = multihost_utils.process_allgather(np.int32(len(data))).tolist()
    padded = data.ljust(1 << max(sizes).bit_length())  # Each size is compiled anew.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def from_primary(arrays: Any) -> Any:
    """Broadcasts the first process's arrays. The others pass arrays of the same shapes."""
    return arrays if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(arrays)


def largest(*values: int) -> list[int]:
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def is_spread(array: Any) -> bool:
    """Says whether some of an array is only on other hosts."""
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def to_host(array: Any) -> np.ndarray:
    """The whole array in NumPy, wherever its slices are."""
    if is_spread(array):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
