"""An exported folder: `metadata.json`, and a safetensors file of weights and their checksum."""

import shutil
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from vit_jax.cache import checksum
from vit_jax.messages import InputError
from vit_jax.workdir.metadata import METADATA_FILE, Metadata, Weights

WEIGHTS_FILE = "weights.safetensors"


def write_exported(folder: Path, metadata: Metadata, weights: Weights) -> None:
    folder.mkdir()
    arrays = {name: np.ascontiguousarray(array) for name, array in weights.items()}
    safetensors.numpy.save_file(arrays, folder / WEIGHTS_FILE, {"checksum": checksum(arrays)})
    metadata.write(folder)
    shutil.copymode(folder / METADATA_FILE, folder / WEIGHTS_FILE)  # The library ignores the umask.


def read_exported(folder: Path) -> Weights:
    path = folder / WEIGHTS_FILE
    try:
        with safetensors.safe_open(path, "numpy") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if checksum(weights) != (file.metadata() or {}).get("checksum"):
                raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy or export it again.") from error
    return weights
