"""Our own export: a folder that `load` opens, with the weights as safetensors."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from vit_jax.cache import checksum
from vit_jax.config import typed
from vit_jax.data.sources import FROM_PYTHON, is_files
from vit_jax.datasets import stored_splits
from vit_jax.datasets.sources import is_at_hand
from vit_jax.datasets.splitting import DataOptions
from vit_jax.inference.loader import read_stored
from vit_jax.messages import InputError, RunError
from vit_jax.own_code import is_reference
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.exported import remember_data, write_exported
from vit_jax.workdir.metadata import FAMILIARITY_FILE, LOCATIONS, OUT_OF_FOLD_FILE, write_arrays


def write_folder(model: Any, folder: Path) -> str:
    reference = ReferenceOutputs(model.module, model.metadata, model.task)
    config = {key: _without_path(key, value) for key, value in model.metadata.config.items()}
    metadata = dataclasses.replace(
        model.metadata, config=config, witness=reference.of(model.weights)
    )
    write_exported(folder, metadata, model.weights)
    if familiarity := getattr(model, "familiarity", None):
        write_arrays(folder / FAMILIARITY_FILE, vars(familiarity))
    if out_of_fold := getattr(model, "out_of_fold", None):
        write_arrays(folder / OUT_OF_FOLD_FILE, vars(out_of_fold))
    if model.metadata.config:
        model.seen.export(folder)
    reference.code.write(folder, with_diff=False)
    read, weights = read_stored(folder)
    if read.to_json() != metadata.to_json() or checksum(weights) != checksum(model.weights):
        raise RunError("The export did not read back as it was written, so it was not kept.")
    remember_data(model.metadata)
    if is_at_hand(model.metadata.config.get("data.source", "")):
        data = typed(DataOptions, model.metadata.as_config().data)
        with contextlib.suppress(InputError, OSError):  # An export does not need the data.
            if splits := stored_splits.read(model.folder, model.metadata, data):
                stored_splits.keep_in_cache(splits, model.metadata)
    return "it reads back bit for bit"


def _without_path(key: str, value: Any) -> Any:
    """Removes the folders from a path, since they may name a person or a client."""
    if is_reference(value):
        return Path(value).name
    if key in LOCATIONS:
        return (
            value
            if value.startswith("hf:") or not (is_files(value) or value == FROM_PYTHON)
            else ""
        )
    return "" if key in ("runtime.coordinator", "runtime.listen_on") else value
