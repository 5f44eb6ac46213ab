"""The parts of a checkpoint that several hosts write, when each holds a slice of the state.

Orbax writes NumPy arrays only on the first host, so a part is a safetensors file. The file holds
the arrays' bits as unsigned integers, since that format's NumPy reader lacks bfloat16.
"""

from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import checksum
from vit_jax.workdir.metadata import Weights, read_arrays, write_arrays

Part = dict[str, Any]  # A part's checksum, and each of its arrays' sliced axis and dtype.


def write(folder: Path, host: int, slices: Weights, axes: dict[str, int]) -> Part:
    """Writes one host's slices, and returns their description for the checkpoint's record."""
    bits = {name: x.view(f"u{x.itemsize}") for name, x in slices.items()}
    folder.mkdir(parents=True, exist_ok=True)
    write_arrays(folder / _file_name(host), bits)
    arrays = {name: [axes[name], x.dtype.name] for name, x in slices.items()}
    return {"checksum": checksum(bits), "arrays": arrays}


def read(step_folder: Path, parts: list[Part]) -> Weights:
    """Joins the hosts' slices into whole arrays."""
    by_host = [read_arrays(step_folder / _file_name(host)) for host in range(len(parts))]
    if [checksum(slices) for slices in by_host] != [part["checksum"] for part in parts]:
        raise ValueError("a host's part is from another run")
    whole = {}
    for name, (axis, dtype) in parts[0]["arrays"].items():
        whole[name] = np.concatenate([slices.pop(name) for slices in by_host], axis).view(dtype)
    return whole


def _file_name(host: int) -> str:
    return f"host_{host}.safetensors"
