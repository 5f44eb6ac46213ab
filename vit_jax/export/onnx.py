"""An image model as an ONNX graph, which ONNX Runtime must run to our own outputs."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.data.images.pictures import BACKGROUND
from vit_jax.export.agreement import agreement, trial_pictures
from vit_jax.export.card import onnx_snippet
from vit_jax.inference.classifier import Classifier, logits_of, task_of
from vit_jax.messages import InputError
from vit_jax.precision import int8
from vit_jax.precision.onnx_graph import (
    OPSET,
    check,
    convert,
    run_file,
    save,
    weight_bytes,
    weights_path,
)


def write_onnx(model: Any, file: Path, in_int8: bool = False, source: str = "") -> str:
    """`source` has the images on which int8 is compared with float32."""
    if not isinstance(model, Classifier):
        raise InputError("ONNX export is for image models. Use --format=safetensors.")
    trial = trial_pictures(model, source) if in_int8 else None
    variables, task = jax.tree.map(jax.numpy.asarray, model.variables), task_of(model)
    output = task.finished if model.class_names else "features"

    def finished(outputs: Any) -> Any:
        return task.finish(outputs) if model.class_names else outputs

    def forward(images: jax.Array) -> Any:
        return finished(model.module.apply(variables, images, train=False))

    graph = convert(forward, model.preprocessing, output, "ONNX export")
    graph.metadata_props.update(_description(model, file, in_int8))
    save(graph, file)
    worst = check(file, forward, model.preprocessing, "ONNX export")
    if not trial:
        return f"ONNX Runtime gives our {output} from it to {worst:.1e}, in opset {OPSET}"

    pixels, whole, graph = trial[0], weight_bytes(graph), int8.quantized(graph)
    weights_path(file).unlink(missing_ok=True)
    save(graph, file)
    exact = np.asarray(finished(logits_of(model, pixels)))
    found = agreement(exact, run_file(file, *pixels[:, None]), output, task.categorical)
    fraction = weight_bytes(graph) / whole
    return f"in int8 its weights have {fraction:.0%} of float32's size. On {trial[1]}, {found}"


def _description(model: Classifier, file: Path, in_int8: bool) -> dict[str, str]:
    fitting = dataclasses.asdict(model.preprocessing)
    del fitting["mean"], fitting["std"]  # Whoever saw them would apply them a second time.
    return {
        "input": "float32 [batch, rows, columns, 3], RGB from 0 to 255. The graph normalises it.",
        "class_names": json.dumps(model.class_names),
        "preprocessing": json.dumps(fitting | {"exif_transpose": True, "background": BACKGROUND}),
        "snippet": onnx_snippet(model, file.name, in_int8),
    }
