"""Which precision is the faster on this machine, and how a training step computes in it."""

import functools
from pathlib import Path
from typing import Any

import jax

from vit_jax.messages import say_once
from vit_jax.runtime.kernels import LayerOptions, gpu
from vit_jax.runtime.kernels.bfloat16 import with_bfloat16

LEAST_WIDTH = 192  # In narrower products, converting the numbers costs what the product saves.


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Says whether Linux lists the bfloat16 instructions that XLA uses. Elsewhere it says no."""
    try:
        return b"avx512_bf16" in Path("/proc/cpuinfo").read_bytes()
    except OSError:
        return False


def resolved_precision(precision: str, weights: dict[str, Any]) -> str:
    """Turns "auto" into bfloat16 where that is faster, and otherwise into float32."""
    if precision != "auto":
        return precision
    return "float32" if _why_slower("bfloat16", weights) else "bfloat16"


def for_training(precision: str, layers: LayerOptions) -> tuple[str, LayerOptions]:
    """Returns the type of a step's activations, and its kernels.

    An accelerator keeps the activations in bfloat16. On a CPU, only the products gain from it.
    """
    if precision == "bfloat16" and layers.kernels_for == "cpu":
        return "float32", with_bfloat16(layers)
    return precision, layers


def warn_if_slower(precision: str, weights: dict[str, Any]) -> None:
    if precision != "float32" and (why := _why_slower(precision, weights)):
        say_once(f"Note: {precision} is likely to be slower than float32 here: {why}.")


def _why_slower(precision: str, weights: dict[str, Any]) -> str:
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
