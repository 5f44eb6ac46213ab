"""`metadata.json`: everything but the weights that it takes to use a model."""

import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any, Self

import numpy as np

import vit_jax
from vit_jax.cache import digest
from vit_jax.files import write_whole
from vit_jax.messages import InputError

FORMAT_VERSION = 2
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
    model: dict[str, Any]  # See `models/specs.py`.
    preprocessing: dict[str, Any]
    class_names: list[str]
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # By dotted key.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)  # Fingerprints of the data.
    versions: dict[str, str] = dataclasses.field(default_factory=_versions)
    task_attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    code: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Each that trained it.
    extensions: list[dict[str, int]] = dataclasses.field(default_factory=list)  # By --extend.
    objective: dict[str, Any] = dataclasses.field(default_factory=dict)  # See `main_score`.
    witness: dict[str, Any] = dataclasses.field(default_factory=dict)  # `inference/witness.py`.

    @property
    def reads_text(self) -> bool:
        return self.task == "translation"

    @property
    def main_score(self) -> tuple[str, bool]:
        """The score by which runs are compared, and whether more of it is better."""
        usual = "bleu" if self.reads_text else "accuracy"
        return self.objective.get("score", usual), self.objective.get("maximize", True)

    def to_json(self) -> dict[str, Any]:
        """As it is after a trip through the file, where tuples become lists."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def config_for(self, split: str | None) -> dict[str, Any]:
        """The run's config. A test split that was hidden for tuning is given if asked by name."""
        return self.config | ({"data.score_test": True} if split == "test" else {})

    def require_same_data(self, split: str, fingerprint: str) -> None:
        """In changed data, a held-out split would be drawn anew, and take in training examples."""
        stored = self.inputs.get(f"{split} data")
        hidden = split == "test" and not self.config["data.score_test"]  # So it has no fingerprint.
        if stored != fingerprint and not hidden:
            raise InputError(
                f"The {split} split of {self.config['data.source']} has changed since training "
                f"({stored} -> {fingerprint}). Name what to score, with evaluate --data."
            )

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
        names = {field.name for field in dataclasses.fields(cls)}  # Format 1 lacks some.
        return cls(**{name: fields[name] for name in names & fields.keys()})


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
    write_whole(path, (json.dumps(fields, indent=2) + "\n").encode())
