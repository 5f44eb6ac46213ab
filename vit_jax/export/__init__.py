"""A model as files for other programs. Nothing gets its final name until it has been checked."""

import tempfile
from pathlib import Path
from typing import Any

import safetensors

from vit_jax.export.folder import write_folder
from vit_jax.export.onnx import write_onnx
from vit_jax.messages import InputError, cannot_write

FORMATS = {"safetensors": write_folder, "onnx": write_onnx}


def export(model: Any, form: str, out: Path) -> str:
    """Returns what the check found."""
    if out.exists():
        raise InputError(f"{out} exists already. Delete it, or choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            draft = Path(scratch, out.name)
            checked = FORMATS[form](model, draft)
            draft.rename(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise cannot_write(out, error, "--out") from error
    return checked
