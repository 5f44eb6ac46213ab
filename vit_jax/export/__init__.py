"""A model as files for other programs. Nothing gets its final name until it has been checked."""

import os
from pathlib import Path
from typing import Any

import safetensors

from vit_jax.export.card import card_of, card_path
from vit_jax.export.drafts import drafts_for
from vit_jax.export.folder import write_folder
from vit_jax.export.onnx import write_onnx
from vit_jax.export.scores import Scores, scores_of
from vit_jax.export.transformers import write_transformers
from vit_jax.messages import InputError, cannot_write
from vit_jax.precision.onnx_graph import weights_path

FORMATS: dict[str, Any] = {
    "safetensors": write_folder,
    "onnx": write_onnx,
    "transformers": write_transformers,
}


def export(
    model: Any,
    form: str,
    out: Path,
    workdir: Path | None = None,
    precision: str = "float32",
    source: str = "",
) -> str:
    """Returns what the check found. `workdir` is the model's run, whose scores the card gives."""
    in_int8 = (form, precision) == ("onnx", "int8")
    if precision != "float32" and not in_int8:
        raise InputError("Exports are in float32, except for --format=onnx --precision=int8.")
    if source and not in_int8:
        raise InputError("--data is what an export in int8 is checked on. Leave it out.")
    for path in (out, card_path(form, out), *([weights_path(out)] if form == "onnx" else [])):
        if os.path.lexists(path):
            raise InputError(f"{path} exists already. Delete it, or choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with drafts_for(out.parent) as scratch:
            draft = scratch / out.name
            checked = (
                write_onnx(model, draft, True, source) if in_int8 else FORMATS[form](model, draft)
            )
            scores = scores_of(model, workdir, precision) if workdir else Scores()
            card = card_of(model, form, draft, scores, checked if in_int8 else "")
            card_path(form, draft).write_text(card, encoding="utf-8", errors="backslashreplace")
    except (OSError, safetensors.SafetensorError) as error:
        raise cannot_write(out, error, "--out") from error
    return checked
