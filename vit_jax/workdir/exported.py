"""An exported folder: `metadata.json`, and a safetensors file of weights and their checksum."""

import dataclasses
from pathlib import Path

import numpy as np

from vit_jax.cache import digest, recall, remember
from vit_jax.workdir.metadata import WEIGHTS_FILE, Metadata, Weights, read_json, write_arrays
from vit_jax.workdir.runs import RESULTS_FILE

PROBE_FOLDER = "first_probe"  # In the workdir of a fine-tuning run.


def model_folder(folder: Path) -> Path:
    """Returns the folder that holds a MODEL. Fine-tuning that lost to its probe names that one."""
    has_probe = (folder / PROBE_FOLDER).is_dir() and (folder / RESULTS_FILE).is_file()
    if has_probe and read_json(folder / RESULTS_FILE).get("model") == PROBE_FOLDER:
        return folder / PROBE_FOLDER
    return folder


def write_exported(folder: Path, metadata: Metadata, weights: Weights) -> None:
    folder.mkdir()
    metadata.write(folder)
    write_arrays(folder / WEIGHTS_FILE, weights)


def remember_data(metadata: Metadata) -> None:
    """Notes an export's data source in this machine's cache. The export itself holds no path."""
    keys = ("data.source", "data.unlabelled", "data.archive")
    if metadata.config.get("data.source"):
        remember(
            _key(metadata), {key: np.array(x) for key, x in metadata.config.items() if key in keys}
        )


def with_data(metadata: Metadata) -> Metadata:
    if not metadata.config or metadata.config["data.source"]:
        return metadata
    paths = {key: str(x) for key, x in (recall(_key(metadata)) or {}).items() if str(x)}
    return dataclasses.replace(metadata, config=metadata.config | paths)


def _key(metadata: Metadata) -> str:
    return digest("data of", sorted(metadata.inputs.items()))
