"""Runs the dense layers in int8, in ONNX Runtime. XLA's int8 products are no faster than floats.

Each column of a matrix has its own scale, and so has each token. A few tokens of a large ViT are a
hundred times the size of the rest, and one scale for all would round the others to zero.
"""

import functools
import importlib.metadata
import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import cached_arrays, digest
from vit_jax.data.threads import on_all_cores
from vit_jax.inference.onnx_graph import (
    MAX_INLINE_BYTES,
    OPSET,
    PROVIDERS,
    constant,
    needing_the_extra,
    rewritten,
    scalar,
    weight_bytes,
)
from vit_jax.messages import InputError, progress_bar


def sums_bytes_exactly(options: Any = None) -> bool:
    """Says whether ONNX Runtime, with these options, adds products of bytes in 32 bits.

    Arm and x86 with VNNI use 32 bits. Older x86 uses 16, which can overflow. The check multiplies
    the largest bytes and looks at their sum.
    """
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rows = np.full((16, 64), 255, np.uint8)
    matrix = np.full((64, 16), 127, np.int8)
    stored = {"matrix": matrix, "rows_zero": np.zeros((), np.uint8), "zero": np.zeros((), np.int8)}
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["rows", *stored], ["sums"])],
        "largest products",
        [helper.make_tensor_value_info("rows", TensorProto.UINT8, rows.shape)],
        [helper.make_tensor_value_info("sums", TensorProto.INT32, (16, 16))],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)
    return bool((session.run(None, {"rows": rows})[0] == 64 * 255 * 127).all())


@functools.cache
def weight_bits() -> int:
    return 8 if sums_bytes_exactly() else 7


@functools.cache
def signature() -> str:
    """Hashes all that decides how int8 rounds here, for the keys of caches."""
    has_extra = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    bits = weight_bits() if has_extra else None
    names = ("int8.py", "onnx_graph.py")
    return digest(bits, *(Path(__file__).with_name(name).read_bytes() for name in names))


def quantized(graph: Any) -> Any:
    """Returns the graph with its dense layers on tokens in int8."""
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
    is_plain_product = plain | settings == plain
    matrix = constant(kernel)
    if matrix is None or not is_plain_product:
        return None
    steps = np.maximum(np.abs(matrix).max(axis=0), 1e-20) / (2 ** (weight_bits() - 1) - 1)
    levels = stored("levels", np.rint(matrix / steps).astype(np.int8))

    def product(rows: Any) -> Any:
        """Builds a quantised matrix product from five steps, which ONNX Runtime fuses into one."""
        numbers, step, zero = op.DynamicQuantizeLinear(rows, _outputs=3)
        sums = op.Cast(op.MatMulInteger(numbers, levels, zero), to=onnx_ir.DataType.FLOAT)
        return op.Mul(sums, op.Mul(step, stored("steps", steps)))

    rows = op.Reshape(tokens, shape)
    if tokens.producer() and tokens.producer().op_type == "LayerNormalization":
        return op.Add(product(rows), bias)  # The norm has given every token the same size.
    high = op.ReduceMax(rows, axes=[1])
    low = op.ReduceMin(rows, axes=[1])
    size = op.Max(high, op.Neg(low), op.Constant(value=scalar(1e-20)))
    return op.Add(op.Mul(product(op.Div(rows, size)), size), bias)


class Int8Forward:
    """Runs an int8 graph one image at a time, so that no image's rounding depends on another."""

    def __init__(self, key: str, make_graph: Callable[[], Any]) -> None:
        with needing_the_extra("int8"):
            import onnxruntime

            versions = [importlib.metadata.version(name) for name in ("jax2onnx", "onnxscript")]

        def convert() -> dict[str, np.ndarray]:
            import onnx_ir

            graph = quantized(make_graph())
            if weight_bytes(graph) > MAX_INLINE_BYTES:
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
        rows = iter(progress_bar(outputs, total=count, unit=" images", **options))
        while batch := list(itertools.islice(rows, 256)):
            yield np.stack(batch)
