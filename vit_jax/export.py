"""A model as files for other programs. Nothing gets its final name until it has been checked."""

import contextlib
import dataclasses
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from vit_jax import evaluation
from vit_jax.cache import checksum
from vit_jax.inference.classifier import Classifier, logits_of
from vit_jax.inference.loader import read_model
from vit_jax.messages import InputError, RunError, cannot_write
from vit_jax.workdir.exported import write_exported

ONNX_TOLERANCE = 1e-4


def export(model: Any, form: str, out: Path) -> str:
    """Returns what the check found."""
    if out.exists():
        raise InputError(f"{out} exists already. Delete it, or choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            draft = Path(scratch, out.name)
            checked = _safetensors(model, draft) if form == "safetensors" else _onnx(model, draft)
            draft.rename(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise cannot_write(out, error, "--out") from error
    return checked


def _safetensors(model: Any, folder: Path) -> str:
    write_exported(folder, model.metadata, model.weights)
    metadata, weights = read_model(folder)
    if metadata.to_json() != model.metadata.to_json() or checksum(weights) != checksum(
        model.weights
    ):
        raise RunError("The export did not read back as it was written, so it was not kept.")
    return "it reads back bit for bit"


def _onnx(model: Any, file: Path) -> str:
    if not isinstance(model, Classifier):
        raise InputError("ONNX export is for image models. Use --format=safetensors.")
    try:
        import jax2onnx
        import onnx
        import onnxruntime
    except ImportError as error:
        raise InputError(
            "ONNX needs an extra. Run: pip install 'jax2onnx>=0.17' onnxruntime"
        ) from error

    variables, size = jax.tree.map(jax.numpy.asarray, model.variables), model.preprocessing.size
    output = "probabilities" if model.class_names else "features"

    def forward(pixels: jax.Array) -> Any:
        outputs: Any = model.module.apply(
            variables, model.preprocessing.normalize(pixels), train=False
        )
        return jax.nn.softmax(outputs) if model.class_names else outputs

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr), jax.numpy_rank_promotion("allow"):
        graph = jax2onnx.to_onnx(
            forward, [("batch", *size, 3)], input_names=["pixels"], output_names=[output]
        )
    del graph.graph.value_info[:]  # Optional notes of inner shapes, some of them wrong.
    described = {
        "input": "float32 [batch, rows, columns, 3], RGB from 0 to 255. The graph normalises it.",
        "class_names": json.dumps(model.class_names),
        "preprocessing": json.dumps(dataclasses.asdict(model.preprocessing)),
    }
    onnx.helper.set_model_props(graph, described)
    onnx.save(graph, file)

    session, worst = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]), 0.0
    pixels = np.random.default_rng(0).integers(256, size=(3, *size, 3), dtype=np.uint8)
    expected = logits_of(model, pixels)
    expected = evaluation.softmax(expected) if model.class_names else expected
    for count in (1, 3):
        (actual,) = session.run(None, {"pixels": pixels[:count].astype(np.float32)})
        worst = np.maximum(worst, np.abs(actual - expected[:count]).max())
    if not worst <= ONNX_TOLERANCE * max(1, np.abs(expected).max()):
        raise RunError(
            f"ONNX Runtime's {output} differ from ours by {worst:.1e}, so it was not kept."
        )
    return f"ONNX Runtime gives our {output} to {worst:.1e}"
