"""Picks the importer for a MODEL that was not made here."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vit_jax.messages import InputError
from vit_jax.pretrained import dinov3, google, huggingface, open_clip, timm, two_towers
from vit_jax.pretrained.adapters import adapter_files, refuse_adapter
from vit_jax.pretrained.checkpoint import ImportedCheckpoint
from vit_jax.workdir.metadata import read_json

FAMILIES = {kind: family for family in (huggingface, dinov3, two_towers) for kind in family.KINDS}


def is_importable(model: str) -> bool:
    path = Path(model).expanduser()
    is_npz = path.suffix.lower() == ".npz" and path.is_file()
    is_folder = (path / "config.json").is_file() or bool(adapter_files(path))
    return model.startswith("hf:") or is_npz or is_folder


def import_checkpoint(model: str) -> ImportedCheckpoint:
    path = Path(model).expanduser()
    name = model.removeprefix("hf:")
    is_on_hub = name != model
    if is_on_hub:
        from vit_jax.pretrained import hub

        path = hub.fetch_config(name).parent
    else:
        refuse_adapter(path, model)
    with malformed_as_input_error(model):
        if path.is_file():
            return google.read(path)
        config = _without_nulls(read_json(path / "config.json"))
        layout = (
            timm
            if "architecture" in config
            else FAMILIES.get(config.get("model_type", ""), huggingface)
        )
        layout.check(config, model)
        if is_on_hub:
            fallback = open_clip.WEIGHTS_FILE if layout is timm else ""
            path = hub.fetch_rest(name, path / "config.json", layout.OPTIONAL_FILES, fallback)
        return layout.read(path, config, model)


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    """Drops a config's null values, which libraries write for keys at their defaults."""
    kept = {key: value for key, value in config.items() if value is not None}
    return {key: _without_nulls(x) if isinstance(x, dict) else x for key, x in kept.items()}


@contextlib.contextmanager
def malformed_as_input_error(model: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(
            f"{model} has a missing or malformed entry in its config or its weights "
            f"({type(error).__name__}: {error}). Download or save it again."
        ) from error
