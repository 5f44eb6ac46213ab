"""Where the state is sharded over several hosts, each host saves the slices that it holds."""

import secrets
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vit_jax.runtime import hosts
from vit_jax.runtime.placement import AXIS
from vit_jax.workdir import host_parts
from vit_jax.workdir.checkpoints import Checkpoints, Record
from vit_jax.workdir.metadata import Weights


def split_off_part(
    checkpoints: Checkpoints,
    step: int,
    arrays: dict[str, Any],
    check: Callable[[Weights, int], None],
) -> tuple[dict[str, Any], Callable[[], Record] | None]:
    """Returns the arrays that the first host must save, and a function that saves this host's part.

    If the hosts do not all see one workdir, there are no parts, and the first one saves it all.
    """
    if not _is_shared(checkpoints):
        return arrays, None
    spread = {name: x for name, x in arrays.items() if hosts.is_spread(x)}
    axes = {name: list(x.sharding.spec).index(AXIS) for name, x in spread.items()}
    slices = {name: _own_slice(x, axes[name]) for name, x in spread.items()}

    def write_part() -> Record:
        check(slices, step)
        with checkpoints.explaining_failure(step):
            return host_parts.write(checkpoints.drafts_of(step), jax.process_index(), slices, axes)

    return {name: x for name, x in arrays.items() if name not in spread}, write_part


def _is_shared(checkpoints: Checkpoints) -> bool:
    """Says whether every host can see a folder that the first one has just made."""

    def make_folder() -> str:
        name = f"draft-{secrets.token_hex(8)}"
        (checkpoints.folder / name).mkdir(parents=True)
        return name

    folder = checkpoints.folder / hosts.on_primary(make_folder)
    is_shared = all(hosts.on_all(folder.is_dir))
    hosts.on_primary(folder.rmdir)
    return is_shared


def _own_slice(array: jax.Array, axis: int) -> np.ndarray:
    """Joins this host's shards. Its devices are neighbours in the mesh, so they make one slice."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[axis].start)
    return np.concatenate([np.asarray(shard.data) for shard in shards], axis)
