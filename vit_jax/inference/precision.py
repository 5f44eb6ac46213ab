"""Inference in bfloat16, and the checks of whether a lower precision is faster on this machine."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.config.keys import PRECISIONS
from vit_jax.inference.onnx_graph import OPSET, PROVIDERS
from vit_jax.messages import InputError, say_once
from vit_jax.runtime.kernels import LayerOptions, blockwise, gpu, guard
from vit_jax.runtime.kernels.table import Kernel, attention_kernel
from vit_jax.runtime.kernels.unread import kernel_for_each
from vit_jax.workdir.metadata import Weights

LEAST_WIDTH = 192  # In narrower products, converting the numbers costs what the product saves.


def require_known(precision: str) -> None:
    known = (*PRECISIONS, "auto")
    if precision not in known:
        raise InputError(f"precision={precision!r} must be one of {', '.join(known)}.")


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
def cpu_has_bfloat16() -> bool:
    """Says whether Linux lists the bfloat16 instructions that XLA uses. Elsewhere it says no."""
    try:
        return b"avx512_bf16" in Path("/proc/cpuinfo").read_bytes()
    except OSError:
        return False


def resolved_precision(precision: str, weights: Weights) -> str:
    """Turns "auto" into bfloat16 where that is faster, and otherwise into float32."""
    if precision != "auto":
        return precision
    return "float32" if _why_slower("bfloat16", weights) else "bfloat16"


def warn_if_slower(precision: str, weights: Weights) -> None:
    if precision != "float32" and (why := _why_slower(precision, weights)):
        say_once(f"Note: {precision} is likely to be slower than float32 here: {why}.")


def _why_slower(precision: str, weights: Weights) -> str:
    on_cpu = jax.default_backend() == "cpu"
    widest = max((min(x.shape) for x in weights.values() if x.ndim == 2), default=0)
    if precision == "int8" and not on_cpu:
        return "it runs on the CPU. On an accelerator, use bfloat16"
    if precision == "bfloat16" and on_cpu and not cpu_has_bfloat16():
        return "this processor lists no bfloat16 instructions that XLA uses. Try int8"
    if jax.default_backend() == "gpu" and not gpu.has_fused_attention(jax.local_devices()):
        return "of GPUs, only NVIDIA's from Ampere on are known to have bfloat16 instructions"
    if widest < LEAST_WIDTH:
        return "this model's dense layers are too small to gain from it"
    return ""


# Products of bfloat16 numbers, summed in float32. Norms, softmax and residuals stay in float32.


def rounded(weights: Weights) -> Weights:
    """Casts the dense layers' matrices to bfloat16. The head's is small, and stays exact."""
    result = dict(weights)
    for name, array in weights.items():
        is_matrix = array.ndim == 2 and name.endswith("/kernel")
        if is_matrix and not name.endswith("head/kernel"):
            result[name] = array.astype(jnp.bfloat16)
    return result


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type="f")


@kernel_for_each("row")
def bfloat16_affine(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    rows = _product(x.reshape(-1, x.shape[-1]), kernel)
    return (rows if bias is None else rows + bias[None]).reshape(*x.shape[:-1], -1)


@kernel_for_each("query")
def bfloat16_attention(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    query = query * query.shape[-1] ** -0.5
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))  # Heads before tokens.
    scores = _product(query, key.mT)
    scores = scores if mask is None else jnp.where(mask, scores, -1e30)
    exps = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (_product(exps, value) / exps.sum(-1, keepdims=True)).swapaxes(1, 2)


@kernel_for_each("query")
def bfloat16_gpu_attention(
    query: Array, key: Array, value: Array, mask: Array | None = None
) -> Array:
    """Uses cuDNN for the shapes that suit it."""
    if not gpu.suits_cudnn(query, key, mask):
        return bfloat16_attention(query, key, value, mask)
    inputs = [x.astype(jnp.bfloat16) for x in (query, key, value)]
    return gpu.fused_attention(*inputs).astype(jnp.float32)


def _dense(layer: nn.Dense, x: Array) -> Array | None:
    params = nn.unbox(layer.variables["params"])
    if params["kernel"].dtype == jnp.bfloat16 and guard.only_sets(layer, "features", "use_bias"):
        return bfloat16_affine(x, params["kernel"], params["bias"] if layer.use_bias else None)
    return None


def with_bfloat16(layers: LayerOptions) -> LayerOptions:
    def attention(query: Array, key: Array, *others: Any) -> Array | None:
        """On a CPU, leaves long sequences to the kernel that needs only linear memory."""
        if layers.kernels_for == "gpu":
            return bfloat16_gpu_attention(query, key, *others)
        is_long = layers.kernels_for == "cpu" and blockwise.is_faster(query, key)
        return None if is_long else bfloat16_attention(query, key, *others)

    kernels = Kernel(nn.Dense, "__call__", _dense), attention_kernel(attention)
    return dataclasses.replace(layers, first_kernels=kernels)
