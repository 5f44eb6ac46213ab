"""A function of images as an ONNX graph, which is held as an `onnx_ir.Model`.

jax2onnx spells out each LayerNorm, GELU and attention. Where those steps are found unchanged, they
take the form that runs fastest in ONNX Runtime. Anything else stays as the model has it.
"""

import contextlib
import importlib.metadata
import logging
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, RunError, cause_of

OPSET = 17  # The first with LayerNormalization.
IR_VERSION = 8  # That opset's file format. A runtime refuses any that is newer than itself.
TOLERANCE = 1e-4
PROVIDERS = ["CPUExecutionProvider"]
MAX_INLINE_BYTES = 2**31 - 2**26  # A protobuf holds under 2 GiB, and the nodes need some of that.


def graph_of(
    function: Callable[..., Any], fit: Preprocessing, output: str, purpose: str
) -> tuple[Any, float]:
    """Returns a graph that has been checked against `function`, and their largest difference."""
    graph = convert(function, fit, [output], purpose)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.onnx")
        save(graph, file)
        return graph, check(file, function, fit, purpose)


def convert(
    function: Callable[..., Any], fit: Preprocessing, outputs: list[str], purpose: str
) -> Any:
    """Converts a function of normalised images to a graph that takes fitted pixels in float32."""
    require_extra(purpose)
    with needing_the_extra(purpose):
        import flax.nnx  # noqa: F401  (jax2onnx needs it, and it fails with some versions of JAX.)
        import jax2onnx
        from onnxscript.rewriter.pattern import RewriteRule

    # The constants are whole rows, since ONNX Runtime is slow to broadcast over three channels.
    row = np.full((1, 1, *fit.shape[1:]), 255.0)
    centre = (row * fit.mean).astype(np.float32)
    slope = (1 / (row * fit.std)).astype(np.float32)
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(sys.stderr), jax.numpy_rank_promotion("allow"):
            graph = jax2onnx.to_onnx(
                lambda pixels: function((pixels - centre) * slope),
                [("batch", *fit.shape)],
                opset=OPSET,
                input_names=["pixels"],
                output_names=outputs,
                return_mode="ir",
            )
    except Exception as error:  # Such as an operation of the user's that ONNX lacks.
        raise RunError(
            f"{purpose} is not possible: jax2onnx could not convert this model "
            f"({type(error).__name__}: {cause_of(error)})."
        ) from error
    graph.ir_version = IR_VERSION
    _remove_dropout(graph)
    rules = [
        RewriteRule(_spelt_norm, _norm),
        RewriteRule(_spelt_gelu, _gelu),
        RewriteRule(_spelt_attention, _attention),
    ]
    return rewritten(graph, rules)


def check(file: Path, function: Callable[..., Any], fit: Preprocessing, purpose: str) -> float:
    """Checks the saved graph against `function`, and returns their largest difference."""
    noise = fit.noise(3)
    with jax.default_matmul_precision("highest"):  # An accelerator's default keeps fewer digits.
        # Not under `jit`, which would copy every weight into the program as a constant.
        expected = _side_by_side(function(fit.normalize(jax.numpy.asarray(noise))))
    found = run_file(file, noise[:1], noise, pick=_side_by_side)
    worst = np.abs(found - expected[[0, 0, 1, 2]]).max()
    if not worst <= TOLERANCE * max(1, np.abs(expected).max()):
        raise RunError(
            f"{purpose} is not possible: ONNX Runtime's outputs differ from ours by {worst:.1e}."
        )
    return worst


def _side_by_side(outputs: Any) -> np.ndarray:
    return np.hstack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(outputs)])


def weight_bytes(graph: Any) -> int:
    return sum(value.const_value.nbytes for value in graph.graph.initializers.values())


def weights_path(file: Path) -> Path:
    """Returns where the weights go if they are too large for the file itself."""
    return file.with_name(f"{file.name}.data")


def save(graph: Any, file: Path) -> None:
    import onnx_ir

    beside = weights_path(file).name if weight_bytes(graph) > MAX_INLINE_BYTES else None
    # Without a format, a name such as model.json would choose one that no runtime reads.
    onnx_ir.save(graph, file, format="protobuf", external_data=beside)


def run_file(
    file: Path, *batches: np.ndarray, pick: Any = lambda outputs: outputs[0]
) -> np.ndarray:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(file, providers=PROVIDERS)
        return np.concatenate([pick(session.run(None, {"pixels": np.float32(x)})) for x in batches])
    except Exception as error:  # ONNX Runtime's errors have no common class.
        raise RunError(f"ONNX Runtime cannot run this model: {cause_of(error)}.") from error


def rewritten(graph: Any, rules: list[Any]) -> Any:
    from onnxscript.rewriter import rewrite

    graph = rewrite(graph, rules)
    for node in graph.graph.all_nodes():
        node.metadata_props.clear()
    for value in (value for node in graph.graph for value in node.outputs):
        if not value.is_graph_output():  # Optional notes of inner shapes, some of them wrong.
            value.shape = value.type = None
    return graph


def constant(value: Any) -> np.ndarray | None:
    return None if value.const_value is None else value.const_value.numpy()


def scalar(number: float) -> Any:
    import onnx_ir

    return onnx_ir.tensor(np.array(number, np.float32))


def _remove_dropout(graph: Any) -> None:
    """Removes Dropout nodes, which do nothing in inference and which OpenCV cannot read."""
    from onnx_ir.passes.common import IdentityEliminationPass

    for node in graph.graph.all_nodes():
        if node.op_type == "Dropout" and len(node.outputs) == 1:
            training = constant(node.inputs[2]) if len(node.inputs) > 2 else np.False_
            if training is not None and not training:
                node.op_type = "Identity"
                node.resize_inputs(1)
                node.attributes.clear()
    IdentityEliminationPass()(graph)


def _spelt_norm(op: Any, x: Any, scale: Any, bias: Any, epsilon: Any) -> Any:
    mean = op.ReduceMean(x, _outputs=["mean"])
    square = op.ReduceMean(op.Mul(x, x), _outputs=["square"])
    variance = op.Max(op.Sub(square, op.Mul(mean, mean)), 0.0)
    return op.Add(op.Mul(op.Div(op.Sub(x, mean), op.Sqrt(op.Add(variance, epsilon))), scale), bias)


def _norm(op: Any, x: Any, scale: Any, bias: Any, epsilon: Any, mean: Any, square: Any) -> Any:
    found: list[Any] = [constant(each) for each in (scale, bias, epsilon)]
    if any(each is None for each in found) or x.shape is None or found[0].ndim != 1:
        return None
    rank = len(x.shape)
    for each in (mean, square):
        axes = each.producer().attributes.get_ints("axes", ())
        if [axis % rank for axis in axes] != [rank - 1]:  # Not a norm over the last axis.
            return None
    return op.LayerNormalization(x, scale, bias, epsilon=found[2].item())


def _spelt_gelu(op: Any, x: Any) -> Any:
    return op.Mul(op.Mul(0.5, x), op.Add(1.0, op.Erf(op.Mul(x, 0.5**0.5))))


def _gelu(op: Any, x: Any) -> Any:
    """Rewrites GELU as PyTorch exports it, which is the form that runtimes fuse into one kernel."""
    root = op.Constant(value=scalar(2**0.5))
    one = op.Constant(value=scalar(1))
    half = op.Constant(value=scalar(0.5))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root)), one)), half)


def _spelt_attention(op: Any, query: Any, key: Any, value: Any, scale: Any) -> Any:
    scores = op.Mul(op.Einsum(query, key, equation="bqhd,bkhd->bhqk"), scale)
    return op.Einsum(op.Softmax(scores, axis=3), value, equation="bhqk,bkhd->bqhd")


def _attention(op: Any, query: Any, key: Any, value: Any, scale: Any) -> Any:
    """Rewrites attention's Einsum as MatMul, which is faster, and which more runtimes have."""
    query = op.Transpose(query, perm=[0, 2, 1, 3])
    value = op.Transpose(value, perm=[0, 2, 1, 3])
    scores = op.Mul(op.MatMul(query, op.Transpose(key, perm=[0, 2, 3, 1])), scale)
    return op.Transpose(op.MatMul(op.Softmax(scores, axis=3), value), perm=[0, 2, 1, 3])


# The `onnx` extra, and how to install it without disabling an accelerator.


# As in pyproject.toml.
REQUIREMENTS = ("jax2onnx>=0.17", "onnxruntime>=1.24.1", "onnxscript>=0.7", "jax!=0.12.2")


@contextlib.contextmanager
def needing_the_extra(purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{purpose} needs an extra ({cause_of(error)}). Run: {install_command()}"
        ) from error


def require_extra(purpose: str) -> None:
    with needing_the_extra(purpose):
        import onnxruntime  # noqa: F401


def install_command() -> str:
    """Returns a pip command that keeps JAX and its accelerator plugin at the same version."""
    installed = {
        re.sub("[_.]", "-", (each.name or "").lower())
        for each in importlib.metadata.distributions()
    }
    extras = ["tpu"] if "libtpu" in installed else []
    for name in sorted(installed):
        if plugin := re.fullmatch(r"jax-(cuda(\d+)|rocm\d+|oneapi)-plugin", name):
            system_cuda = plugin[2] and f"nvidia-cudnn-cu{plugin[2]}" not in installed
            extras.append(f"{plugin[1]}-local" if system_cuda else plugin[1])
    return shlex.join(["pip", "install", *REQUIREMENTS, *(f"jax[{extra}]" for extra in extras)])
