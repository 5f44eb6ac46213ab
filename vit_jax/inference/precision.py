"""Inference in bfloat16, and the checks of whether a lower precision is faster on this machine."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy._core._multiarray_umath import __cpu_features__ as FEATURES

from vit_jax.config.keys import PRECISIONS
from vit_jax.inference.onnx_graph import OPSET, PROVIDERS
from vit_jax.messages import InputError, say_once
from vit_jax.runtime.kernels import LayerOptions, blockwise, guard
from vit_jax.runtime.kernels.table import Kernel, attention_kernel
from vit_jax.runtime.kernels.unread import kernel_for_each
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


# Products of bfloat16 numbers, summed in float32. Norms, softmax and residuals stay in float32.


def rounded(weights: Weights) -> Weights:
    """Casts the dense layers' matrices to bfloat16. The head's is small, and stays exact."""
    return {
        name: x.astype(jnp.bfloat16)
        if x.ndim == 2 and name.endswith("/kernel") and not name.endswith("head/kernel")
        else x
        for name, x in weights.items()
    }


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type="f")


@kernel_for_each("row")
def bfloat16_affine(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    rows = _product(x.reshape(-1, x.shape[-1]), kernel)
    return (rows if bias is None else rows + bias[None]).reshape(*x.shape[:-1], -1)


@kernel_for_each("query")
def bfloat16_attention(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    query, key, value = (x.swapaxes(1, 2) for x in (query * query.shape[-1] ** -0.5, key, value))
    scores = _product(query, key.mT)
    scores = scores if mask is None else jnp.where(mask, scores, -1e30)
    exps = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (_product(exps, value) / exps.sum(-1, keepdims=True)).swapaxes(1, 2)


def _dense(layer: nn.Dense, x: Array) -> Array | None:
    params = nn.unbox(layer.variables["params"])
    if params["kernel"].dtype == jnp.bfloat16 and guard.only_sets(layer, "features", "use_bias"):
        return bfloat16_affine(x, params["kernel"], params["bias"] if layer.use_bias else None)
    return None


def with_bfloat16(layers: LayerOptions) -> LayerOptions:
    def attention(query: Array, key: Array, *others: Any) -> Array | None:
        """It leaves long sequences to the kernel that needs only linear memory."""
        is_long = layers.kernels_for == "cpu" and blockwise.is_faster(query, key)
        return None if is_long else bfloat16_attention(query, key, *others)

    forms = Kernel(nn.Dense, "__call__", _dense), attention_kernel(attention)
    return dataclasses.replace(layers, first_kernels=forms)
