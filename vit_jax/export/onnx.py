"""An image model as an ONNX graph, which ONNX Runtime must run to our own outputs."""

import contextlib
import dataclasses
import json
import logging
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.data.images.pictures import BACKGROUND
from vit_jax.export.card import onnx_snippet
from vit_jax.inference.classifier import Classifier, logits_of, task_of
from vit_jax.messages import InputError, RunError, cause_of

ONNX_TOLERANCE = 1e-4
OPSET = 23


def write_onnx(model: Any, file: Path) -> str:
    if not isinstance(model, Classifier):
        raise InputError("ONNX export is for image models. Use --format=safetensors.")
    try:
        import flax.nnx  # noqa: F401  (jax2onnx needs it, and it fails with some versions of JAX.)
        import jax2onnx
        import onnx
        import onnxruntime
    except ImportError as error:
        raise InputError(
            f"ONNX needs an extra ({cause_of(error)}). Run: pip install 'jax2onnx>=0.17' "
            "onnxruntime 'jax<0.12'"
        ) from error

    variables, size = jax.tree.map(jax.numpy.asarray, model.variables), model.preprocessing.size
    task = task_of(model)
    output = task.finished if model.class_names else "features"

    def forward(pixels: jax.Array) -> Any:
        outputs: Any = model.module.apply(
            variables, model.preprocessing.normalize(pixels), train=False
        )
        return task.finish(outputs) if model.class_names else outputs

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    names: dict[str, Any] = {"input_names": ["pixels"], "output_names": [output]}
    try:
        with contextlib.redirect_stdout(sys.stderr), jax.numpy_rank_promotion("allow"):
            graph = jax2onnx.to_onnx(forward, [("batch", *size, 3)], opset=OPSET, **names)
    except Exception as error:  # Such as an operation of the user's that ONNX lacks.
        raise RunError(
            f"jax2onnx could not convert this model ({type(error).__name__}: {cause_of(error)}). "
            "Use --format=safetensors."
        ) from error
    del graph.graph.value_info[:]  # Optional notes of inner shapes, some of them wrong.
    fitting = dataclasses.asdict(model.preprocessing)
    del fitting["mean"], fitting["std"]  # Whoever saw them would apply them a second time.
    described = {
        "input": "float32 [batch, rows, columns, 3], RGB from 0 to 255. The graph normalises it.",
        "class_names": json.dumps(model.class_names),
        "preprocessing": json.dumps(fitting | {"exif_transpose": True, "background": BACKGROUND}),
        "snippet": onnx_snippet(model, file.name),
    }
    onnx.helper.set_model_props(graph, described)
    onnx.save(graph, file)

    session, worst = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]), 0.0
    pixels = np.random.default_rng(0).integers(256, size=(3, *size, 3), dtype=np.uint8)
    with jax.default_matmul_precision("highest"):  # A GPU's or a TPU's default keeps fewer digits.
        expected = logits_of(model, pixels)
    expected = np.asarray(task.finish(expected)) if model.class_names else expected
    for count in (1, 3):
        (actual,) = session.run(None, {"pixels": pixels[:count].astype(np.float32)})
        worst = np.maximum(worst, np.abs(actual - expected[:count]).max())
    if not worst <= ONNX_TOLERANCE * max(1, np.abs(expected).max()):
        raise RunError(
            f"ONNX Runtime's {output} differ from ours by {worst:.1e}, so it was not kept."
        )
    return f"ONNX Runtime gives our {output} to {worst:.1e}, in opset {OPSET}"
