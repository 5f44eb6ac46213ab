"""Agreement between the processes of a run on many hosts.

With one process, each function here is trivial. The communication is in `collectives.py`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np


def is_primary() -> bool:
    """Says whether this is the first process, which is the one that manages the workdir."""
    return jax.process_index() == 0


def on_primary(action: Callable[[], Any]) -> Any:
    """Runs `action` on the primary. Every host gets its result (JSON only), or its error."""
    return action() if _is_alone() else _collectives().on_primary(action)


def on_all(action: Callable[[], Any]) -> list[Any]:
    """Runs `action` on every host. Each gets all the results (JSON only), or the first error."""
    return [action()] if _is_alone() else _collectives().on_all(action)


def from_all(data: bytes) -> list[bytes]:
    """Returns every host's bytes, in the hosts' order."""
    return [data] if _is_alone() else _collectives().from_all(data)


def from_primary(arrays: Any) -> Any:
    """Returns the primary's NumPy arrays. The other hosts pass arrays of the same shapes."""
    return arrays if _is_alone() else jax.tree.map(_collectives().broadcast, arrays)


def largest(*values: int) -> list[int]:
    """Returns, for each value, the largest that any host has."""
    return list(values) if _is_alone() else _collectives().largest(values)


def is_spread(array: Any) -> bool:
    """Says whether some of an array is only on other hosts."""
    if not isinstance(array, jax.Array):
        return False
    return not (array.is_fully_addressable or array.is_fully_replicated)


def to_host(array: Any) -> np.ndarray:
    """Returns the whole array in NumPy, wherever its slices are."""
    return _collectives().gather(array) if is_spread(array) else np.asarray(array)


def _is_alone() -> bool:
    return jax.process_count() == 1


def _collectives() -> ModuleType:
    from vit_jax.runtime import collectives

    return collectives
