"""A stored model's files: `metadata.json`, with all but the weights, and safetensors of arrays."""

import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from ml_collections import ConfigDict

import vit_jax
from vit_jax import registry
from vit_jax.cache import checksum, digest
from vit_jax.config.keys import ARCHITECTURE, default_config, keys_of, nest
from vit_jax.files import write_whole
from vit_jax.messages import InputError

FORMAT_VERSION = 4
METADATA_FILE = "metadata.json"
MAX_JSON_BYTES = 2**24
# Where the inputs are may change. What they hold is compared by its fingerprint.
LOCATIONS = ("data.source", "data.unlabelled", "data.archive", "teacher", "init_from")

# Every variable of a model, by its collection and path: "params/block_0/attn/query/kernel".
Weights = dict[str, np.ndarray]


def _versions() -> dict[str, str]:
    libraries = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"annotated-vit": vit_jax.__version__} | versions


@dataclasses.dataclass(frozen=True)
class Metadata:
    task: str
    model: dict[str, Any]  # See `workdir/modules.py`.
    preprocessing: dict[str, Any]
    class_names: list[str]
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # By dotted key.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)  # Fingerprints of the data.
    versions: dict[str, str] = dataclasses.field(default_factory=_versions)
    task_attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    code: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Each that trained it.
    extensions: list[dict[str, int]] = dataclasses.field(default_factory=list)  # By --extend.
    objective: dict[str, Any] = dataclasses.field(default_factory=dict)  # See `main_score`.
    witness: dict[str, Any] = dataclasses.field(default_factory=dict)  # See `changed_code.py`.

    @property
    def reads_text(self) -> bool:
        """Whether the model's inputs are sentences, and not images of some size."""
        return "size" not in self.preprocessing

    @property
    def main_score(self) -> tuple[str, bool]:
        """The score by which runs are compared, and whether more of it is better."""
        return self.objective["score"], self.objective["maximize"]

    @property
    def first_length(self) -> dict[str, int]:
        """The key for the run's length with its value before any --extend, or else nothing."""
        key = length_key(self.config)
        return {key: self.extensions[0][key.replace("train.", "from_")]} if self.extensions else {}

    def as_config(self) -> ConfigDict:
        """The run's config. An imported model has none, and gets the defaults."""
        values = {key: tuple(x) if isinstance(x, list) else x for key, x in self.config.items()}
        return nest(values) if values else default_config()

    def to_json(self) -> dict[str, Any]:
        """Gives the fields as they would be read back from the file, with lists for tuples."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def write(self, folder: Path) -> None:
        write_json(
            folder / METADATA_FILE, sealed({"format_version": FORMAT_VERSION} | self.to_json())
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / METADATA_FILE
        fields = read_json(path)
        version = fields.get("format_version")
        if not isinstance(version, int):
            raise InputError(f"{path} was not written by annotated-vit. Name another folder.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{folder} is in format {version}, and this version of annotated-vit reads up to "
                f"format {FORMAT_VERSION}. Upgrade annotated-vit."
            )
        if not is_intact(fields):
            raise InputError(f"{path} is damaged or was edited: its checksum is wrong. Restore it.")
        if version < FORMAT_VERSION:
            fields = registry.module(registry.UPGRADE).metadata(fields)
        fields["config"] = _with_defaults(fields["config"])
        return cls(**{x.name: fields[x.name] for x in dataclasses.fields(cls)})


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Gives each key that a run lacks its default. An imported model has no config at all."""
    if not config:
        return config
    defaults = {name: key.default for name, key in keys_of(config["task"]).items()}
    if "model.size" in defaults and "model.size" not in config:  # The model was the user's own.
        defaults = {name: x for name, x in defaults.items() if not name.startswith(ARCHITECTURE)}
    return json.loads(json.dumps(defaults)) | config


def length_key(config: dict[str, Any]) -> str:
    return next((key for key in ("train.tflop", "train.steps") if config.get(key)), "train.epochs")


def sealed(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with a checksum of them, which does not depend on the file's spacing or order."""
    content = {name: value for name, value in fields.items() if name != "checksum"}
    return content | {"checksum": digest(json.dumps(content, sort_keys=True))}


def is_intact(fields: dict[str, Any]) -> bool:
    return sealed(fields)["checksum"] == fields.get("checksum")


def read_json(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_JSON_BYTES + 1)
        if len(data) > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
        if not isinstance(fields := json.loads(data), dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a good copy.") from error
    return fields


def write_json(path: Path, fields: dict[str, Any]) -> None:
    content = (json.dumps(fields, indent=2) + "\n").encode()
    if not (path.is_file() and path.read_bytes() == content):
        write_whole(path, content)


# Files of arrays, with their checksum. An exported folder has its weights in one.


WEIGHTS_FILE = "weights.safetensors"
# A finished run's workdir may have the next two files too.
FAMILIARITY_FILE = "familiarity.safetensors"
OUT_OF_FOLD_FILE = "out_of_fold.safetensors"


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
