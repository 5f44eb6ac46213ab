"""An exported folder: `metadata.json`, and a safetensors file of weights and their checksum."""

import dataclasses
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from vit_jax.cache import checksum, digest, recall, remember
from vit_jax.files import write_whole
from vit_jax.messages import InputError
from vit_jax.workdir.metadata import Metadata, Weights

WEIGHTS_FILE = "weights.safetensors"
FAMILIARITY_FILE = "familiarity.safetensors"  # Also in the workdir of a finished run.


def write_exported(folder: Path, metadata: Metadata, weights: Weights) -> None:
    folder.mkdir()
    metadata.write(folder)
    write_arrays(folder / WEIGHTS_FILE, weights)


def write_arrays(path: Path, arrays: Weights) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_whole(path, safetensors.numpy.save(arrays, {"checksum": checksum(arrays)}))


def read_arrays(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if checksum(arrays) != (file.metadata() or {}).get("checksum"):
                raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy or export it again.") from error
    return arrays


def remember_data(metadata: Metadata) -> None:
    """An export holds no path. This machine's cache does, so that `evaluate` finds the data."""
    keys = ("data.source", "data.unlabelled", "data.archive")
    if metadata.config.get("data.source"):
        remember(_key(metadata), {key: np.array(metadata.config.get(key, "")) for key in keys})


def with_data(metadata: Metadata) -> Metadata:
    if not metadata.config or metadata.config["data.source"]:
        return metadata
    paths = {key: str(x) for key, x in (recall(_key(metadata)) or {}).items() if str(x)}
    return dataclasses.replace(metadata, config=metadata.config | paths)


def _key(metadata: Metadata) -> str:
    return digest("data of", sorted(metadata.inputs.items()))
