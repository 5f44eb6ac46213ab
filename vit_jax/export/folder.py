"""Our own export: a folder that `load` opens, with the weights as safetensors."""

import dataclasses
from pathlib import Path
from typing import Any

from vit_jax.cache import checksum
from vit_jax.inference.classifier import task_of
from vit_jax.inference.loader import read_stored
from vit_jax.inference.witness import Witness
from vit_jax.messages import RunError
from vit_jax.workdir.exported import write_exported


def write_folder(model: Any, folder: Path) -> str:
    task = None if model.metadata.reads_text else task_of(model)
    witness = Witness(model.module, model.metadata, task)
    metadata = dataclasses.replace(model.metadata, witness=witness.of(model.weights))
    write_exported(folder, metadata, model.weights)
    witness.code.write(folder, with_diff=False)
    read, weights = read_stored(folder)
    if read.to_json() != metadata.to_json() or checksum(weights) != checksum(model.weights):
        raise RunError("The export did not read back as it was written, so it was not kept.")
    return "it reads back bit for bit"
