"""How several hosts exchange results, errors and arrays. Every host must make every call.

The rest of the package calls `hosts.py`, which also works with one process.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.messages import Diverged, InputError, RunError

CHUNK_BYTES = 2**26
_SHARED_ERRORS = (Diverged, InputError, RunError)  # A subclass comes before its base.


def on_primary(action: Callable[[], Any]) -> Any:
    outcome = _outcome_of(action) if jax.process_index() == 0 else b""
    size = int(broadcast(np.int32(len(outcome))))
    return _result_from(broadcast(np.frombuffer(outcome.ljust(size), np.uint8)).tobytes())


def on_all(action: Callable[[], Any]) -> list[Any]:
    return [_result_from(outcome) for outcome in from_all(_outcome_of(action))]


def _outcome_of(action: Callable[[], Any]) -> bytes:
    """Runs `action`, and encodes its result or its error, so that no host is left waiting."""
    try:
        outcome = {"result": action()}
    except _SHARED_ERRORS as error:
        kind = next(kind for kind in _SHARED_ERRORS if isinstance(error, kind))
        outcome = {kind.__name__: str(error)}
    except OSError as error:
        outcome = {RunError.__name__: f"On host {jax.process_index()}: {error}"}
    return json.dumps(outcome).encode()


def _result_from(encoded: bytes) -> Any:
    """Returns the result that `_outcome_of` encoded, or raises its error."""
    outcome = json.loads(encoded)
    for kind in _SHARED_ERRORS:
        if kind.__name__ in outcome:
            raise kind(outcome[kind.__name__])
    return outcome["result"]


def from_all(data: bytes) -> list[bytes]:
    sizes = multihost_utils.process_allgather(np.int32(len(data))).tolist()
    padded = data.ljust(_padded_size(max(sizes)))
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def broadcast(array: Any) -> np.ndarray:
    """Returns the primary's array.

    JAX broadcasts by putting a copy on every device. A sharded state may not fit on one, so the
    array's bytes go in chunks.
    """
    result = np.array(array, order="C")
    data = result.reshape(-1).view(np.uint8)
    for start in range(0, len(data), CHUNK_BYTES):
        chunk = data[start : start + CHUNK_BYTES]
        padded = np.pad(chunk, (0, _padded_size(len(chunk)) - len(chunk)))
        received = multihost_utils.broadcast_one_to_all(padded.view(np.uint32))
        chunk[:] = received.view(np.uint8)[: len(chunk)]
    return result


def largest(values: Sequence[int]) -> list[int]:
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()


def gather(array: jax.Array) -> np.ndarray:
    return multihost_utils.process_allgather(array, tiled=True)


def _padded_size(size: int) -> int:
    """Rounds a number of bytes up to a power of two, since each size is compiled anew."""
    return max(4096, 1 << (size - 1).bit_length())
