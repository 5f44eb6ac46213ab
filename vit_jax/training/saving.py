"""Checkpoints in the background. The loop waits only until the arrays are off the devices.

Checking them, their checksums and the writing are a thread's work. The hosts tell each other how
that went when the loop calls `poll`, since only the main thread may run collectives.
"""

import functools
import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from vit_jax.runtime import hosts
from vit_jax.runtime.placement import AXIS
from vit_jax.training.monitor import diverged
from vit_jax.workdir.checkpoints import Checkpoints, Record
from vit_jax.workdir.metadata import Weights

# It gets the model, the state's whole arrays, and a record of each host's part.
Write = Callable[[Weights, Weights, list[Record]], None]


class Saver:
    """It writes one checkpoint at a time. Every host makes every call."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self._thread = checkpoints, ThreadPoolExecutor(max_workers=1)
        self._running: Future[Any] | None = None
        self._then: Callable[[list[Record]], None] | None = (
            None  # Once every host's part is written.
        )

    def start(self, step: int, model: dict[str, Any], state: dict[str, Any], write: Write) -> None:
        self.poll(wait=True)
        spread = {name: x for name, x in state.items() if hosts.is_spread(x)}
        spread = spread if spread and self._is_folder_shared else {}
        axes = {name: list(x.sharding.spec).index(AXIS) for name, x in spread.items()}
        slices = {name: _own_slice(x, axes[name]) for name, x in spread.items()}
        model, whole = _copies(model, {n: x for n, x in state.items() if n not in spread})

        def write_part() -> Record:
            _require_finite(slices, step)
            return self.checkpoints.save_part(step, jax.process_index(), slices, axes)

        def write_rest(parts: list[Record]) -> None:
            if hosts.is_primary():
                _require_finite(whole, step)
                write(model, whole, parts)

        if spread:
            self._running, self._then = self._thread.submit(write_part), write_rest
        else:
            self._running = self._thread.submit(write_rest, [])

    def poll(self, *, wait: bool = False) -> None:
        """Moves a checkpoint on if it can, and raises on every host what went wrong on any."""
        while running := self._running:
            if not wait and not all(hosts.on_all(running.done)):
                return
            then, self._running, self._then = self._then, None, None
            results = hosts.on_all(running.result)
            if then:
                self._running = self._thread.submit(then, results)

    def close(self) -> None:
        """Lets the thread finish, so that nothing is written once the workdir's lock is free."""
        self._thread.shutdown()

    @functools.cached_property
    def _is_folder_shared(self) -> bool:
        """Says whether all hosts see one workdir. If not, the first gathers the state for them."""

        def mark() -> str:
            name = f"draft-{secrets.token_hex(8)}"
            (self.checkpoints.folder / name).mkdir(parents=True)
            return name

        return all(hosts.on_all((self.checkpoints.folder / hosts.on_primary(mark)).is_dir))


def _copies(*groups: dict[str, Any]) -> list[Weights]:
    """Copies each array once, since the next step takes over the state's memory."""
    arrays = {id(x): x for group in groups for x in group.values()}
    for array in arrays.values():
        if isinstance(array, jax.Array) and not hosts.is_spread(array):
            array.copy_to_host_async()
    copies = {key: np.array(hosts.to_host(x)) for key, x in arrays.items()}
    return [{name: copies[id(x)] for name, x in group.items()} for group in groups]


def _own_slice(array: jax.Array, axis: int) -> np.ndarray:
    """A host's devices are neighbours in the mesh, so their shards make up one slice."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[axis].start)
    return np.concatenate([np.asarray(shard.data) for shard in shards], axis)


def _require_finite(arrays: Weights, step: int) -> None:
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise diverged(f"The weights are not finite at step {step}")
