"""Our own export: a folder that `load` opens, with the weights as safetensors."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from vit_jax.cache import checksum
from vit_jax.inference.classifier import familiarity_of, task_of
from vit_jax.inference.loader import read_stored
from vit_jax.inference.witness import Witness
from vit_jax.messages import RunError
from vit_jax.own_code import is_reference
from vit_jax.workdir.exported import FAMILIARITY_FILE, remember_data, write_arrays, write_exported
from vit_jax.workdir.metadata import LOCATIONS


def write_folder(model: Any, folder: Path) -> str:
    task = None if model.metadata.reads_text else task_of(model)
    witness = Witness(model.module, model.metadata, task)
    config = {key: _without_path(key, value) for key, value in model.metadata.config.items()}
    metadata = dataclasses.replace(model.metadata, config=config, witness=witness.of(model.weights))
    write_exported(folder, metadata, model.weights)
    if task and (familiarity := familiarity_of(model)):
        write_arrays(folder / FAMILIARITY_FILE, vars(familiarity))
    witness.code.write(folder, with_diff=False)
    read, weights = read_stored(folder)
    if read.to_json() != metadata.to_json() or checksum(weights) != checksum(model.weights):
        raise RunError("The export did not read back as it was written, so it was not kept.")
    remember_data(model.metadata)
    return "it reads back bit for bit"


def _without_path(key: str, value: Any) -> Any:
    """An export is given to others, and a path may name a person or a client."""
    if is_reference(value):
        return Path(value).name
    if key in LOCATIONS:
        return value if re.fullmatch(r"(hf|tfds):.*|digits|toy", value) else ""
    return "" if key in ("runtime.coordinator", "runtime.listen_on") else value
