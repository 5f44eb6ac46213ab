"""Checks that a workdir holds the very run that is to resume in it, and says what differs."""

from pathlib import Path
from typing import Any

from vit_jax import registry
from vit_jax.messages import InputError, listed
from vit_jax.own_code import is_reference
from vit_jax.workdir.metadata import LOCATIONS, Metadata, length_key

# A run may resume with other values of these keys, and of the `runtime` keys.
MAY_CHANGE: tuple[str, ...] = (*LOCATIONS, "data.skip_unreadable", "train.keep_every")
MAY_CHANGE += tuple(registry.COMPLETERS)  # What these fill in is compared in their place.


def is_longer(config: dict[str, Any], stored: dict[str, Any]) -> bool:
    """Says whether a config trains for longer than the stored one, in the same unit."""
    key = length_key(stored)
    return key == length_key(config) and stored[key] < config[key]


def setting(key: str, value: Any) -> Any:
    """Returns the part of a config value that decides a run's result. A file's path does not."""
    if key.startswith("runtime.") or key in MAY_CHANGE:
        return None
    return value.rpartition(":")[2] if is_reference(value) else value


def require_same_run(workdir: Path, stored: Metadata, now: Metadata) -> None:
    """Raises if the config, the data or the model differs from the stored run's."""
    differences = _differences(stored.to_json(), now.to_json())
    if not differences:
        return
    only_longer = is_longer(now.config, stored.config) and len(differences) == 1
    raise InputError(
        f"{workdir} holds a different run, and was left as it is. What differs "
        f"(stored -> now):{listed(differences)}\nUndo that to resume, or choose another --workdir."
        + (" To train it for longer, add --extend." if only_longer else "")
    )


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    lines = []
    for key, value in new["config"].items():
        before = old["config"].get(key)
        if setting(key, before) != setting(key, value):
            lines.append(f"{key}: {before!r} -> {value!r}")
    for name in old["inputs"] | new["inputs"]:
        before = old["inputs"].get(name, "none")
        value = new["inputs"].get(name, "none")
        if before != value:
            lines.append(f"{name}: {before} -> {value}")
    if old["class_names"] != new["class_names"]:
        lines.append(f"class names: {old['class_names'][:20]} -> {new['class_names'][:20]}")
    # A changed key usually changes the model too, and is the clearer thing to name.
    if not lines and old["model"] != new["model"]:
        lines.append(f"model: {old['model']} -> {new['model']}")
    return lines


def require_same_data(metadata: Metadata, split: str, fingerprint: str) -> None:
    """Refuses changed data, whose held-out split might now hold training examples."""
    stored = metadata.inputs.get(f"{split} data")
    hidden = split == "test" and not metadata.config["data.score_test"]  # So it has no fingerprint.
    if stored != fingerprint and not hidden:
        raise InputError(
            f"The {split} split of {metadata.config['data.source']} has changed since training "
            f"({stored} -> {fingerprint}). Name what to score, with evaluate --data."
        )
