"""What each precision needs of the machine, to be worth its rounding."""

from typing import Any

import jax
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__ as FEATURES

from vit_jax.config.defaults import PRECISIONS
from vit_jax.messages import InputError, say_once
from vit_jax.precision.onnx_graph import OPSET, PROVIDERS
from vit_jax.workdir.metadata import Weights

LEAST_WIDTH = 192  # In narrower products, converting the numbers costs what the product saves.


def require_known(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision={precision!r} must be one of {', '.join(PRECISIONS)}.")


def sums_bytes_exactly(options: Any = None) -> bool:
    """Whether ONNX Runtime, with these session options, adds products of bytes in 32 bits.

    It does on Arm and with any kind of VNNI. Older x86 uses 16 bits, which can overflow. NumPy's
    list of features lacks AVX-VNNI, so this tries the largest products and looks at their sum.
    """
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rows, matrix = np.full((16, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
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


def warn_if_slower(precision: str, weights: Weights) -> None:
    if precision == "float32":
        return
    on_cpu = jax.default_backend() == "cpu"
    widest = max((min(x.shape) for x in weights.values() if x.ndim == 2), default=0)
    if precision == "int8" and not on_cpu:
        why = "it runs on the CPU. On an accelerator, use bfloat16"
    elif precision == "bfloat16" and on_cpu and not FEATURES.get("AVX512BF16"):
        why = "this processor has no bfloat16 instructions that XLA uses. Try int8"
    elif widest < LEAST_WIDTH:
        why = "this model's dense layers are too small to gain from it"
    else:
        return
    say_once(f"Note: {precision} is likely to be slower than float32 here: {why}.")
