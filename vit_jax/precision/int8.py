"""The tokens' dense layers as products of bytes, in ONNX Runtime. XLA's are no faster than floats.

Each column of a matrix has its own scale. So has each token: a few tokens of a large ViT are a
hundred times the size of the rest, and one scale for all would round those others to nothing.
"""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import cached_arrays, digest
from vit_jax.data.batches import on_all_cores
from vit_jax.messages import InputError, progress_bar
from vit_jax.precision.extra import needing_the_extra
from vit_jax.precision.onnx_graph import (
    MAX_INLINE_BYTES,
    PROVIDERS,
    constant,
    rewritten,
    scalar,
    weight_bytes,
)
from vit_jax.precision.processor import sums_bytes_exactly


@functools.cache
def weight_bits() -> int:
    return 8 if sums_bytes_exactly() else 7


@functools.cache
def signature() -> str:
    """Of all that decides how this package rounds, for the keys of caches."""
    bits = weight_bits() if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))) else None
    return digest(bits, *map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))


def quantized(graph: Any) -> Any:
    from onnxscript.rewriter.pattern import RewriteRule

    graph = rewritten(graph, [RewriteRule(_dense_on_tokens, _in_bytes)])
    if not any(node.op_type == "MatMulInteger" for node in graph.graph):
        raise InputError(
            "int8 is for dense layers on tokens, and this model has none. Use float32."
        )
    return graph


def _dense_on_tokens(op: Any, tokens: Any, shape: Any, kernel: Any, bias: Any) -> Any:
    return op.Gemm(op.Reshape(tokens, shape), kernel, bias, _outputs=["output"])


def _in_bytes(op: Any, tokens: Any, shape: Any, kernel: Any, bias: Any, output: Any) -> Any:
    import onnx_ir

    def stored(name: str, array: np.ndarray) -> Any:
        return op.initializer(onnx_ir.tensor(array), name=f"{output.name}_{name}")

    settings = {name: each.value for name, each in output.producer().attributes.items()}
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    if (matrix := constant(kernel)) is None or plain | settings != plain:
        return None
    steps = np.maximum(np.abs(matrix).max(axis=0), 1e-20) / (2 ** (weight_bits() - 1) - 1)
    levels = stored("levels", np.rint(matrix / steps).astype(np.int8))

    def product(rows: Any) -> Any:
        """ONNX Runtime joins these five steps into one."""
        numbers, step, zero = op.DynamicQuantizeLinear(rows, _outputs=3)
        sums = op.Cast(op.MatMulInteger(numbers, levels, zero), to=onnx_ir.DataType.FLOAT)
        return op.Mul(sums, op.Mul(step, stored("steps", steps)))

    rows = op.Reshape(tokens, shape)
    if tokens.producer() and tokens.producer().op_type == "LayerNormalization":
        return op.Add(product(rows), bias)  # The norm has given every token the same size.
    high, low = op.ReduceMax(rows, axes=[1]), op.ReduceMin(rows, axes=[1])
    size = op.Max(high, op.Neg(low), op.Constant(value=scalar(1e-20)))
    return op.Add(op.Mul(product(op.Div(rows, size)), size), bias)


class Int8Forward:
    """Each core takes one image at a time, so no image's rounding depends on another."""

    def __init__(self, key: str, make_graph: Callable[[], Any]) -> None:
        with needing_the_extra("int8"):
            import onnxruntime

            versions = [importlib.metadata.version(name) for name in ("jax2onnx", "onnxscript")]

        def convert() -> dict[str, np.ndarray]:
            import onnx_ir

            if weight_bytes(graph := quantized(make_graph())) > MAX_INLINE_BYTES:
                raise InputError("int8 is for models of up to 2 billion parameters. Use bfloat16.")
            return {"graph": np.frombuffer(onnx_ir.to_proto(graph).SerializeToString(), np.uint8)}

        graph = cached_arrays(digest("int8 graph", key, versions), convert)["graph"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_free_dimension_override_by_name("batch", 1)
        self._session = onnxruntime.InferenceSession(graph.tobytes(), options, PROVIDERS)

    def __call__(self, read: Callable[[np.ndarray], Any], count: int, title: str | None) -> Any:
        def one(row: int) -> np.ndarray:
            return self._session.run(None, {"pixels": np.float32(read(np.array([row])))})[0][0]

        options = {"desc": title, "disable": not title, "leave": False, "delay": 3}
        outputs = on_all_cores(one, range(count))
        return np.stack(list(progress_bar(outputs, total=count, unit=" images", **options)))
