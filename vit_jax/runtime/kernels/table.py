"""The table of kernels: which method each stands in for, and when it may.

Flax's own layers are known by their exact class and their fields. Ours may have been edited or
subclassed, so each of those has a formula that `guard.py` holds the live method to. The kernels
for convolutions, long sequences and GPUs are imported only when a model needs them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax import Array

from vit_jax.models import Attention
from vit_jax.models.blocks import Mlp
from vit_jax.runtime.kernels import cpu, formulas, guard
from vit_jax.runtime.kernels.unread import kernel_for_each

LONG_SEQUENCE = 2048  # From this many tokens on, the buffers of fused products take much memory.


@dataclasses.dataclass(frozen=True)
class Kernel:
    layer: type[nn.Module]
    method: str
    fast: Callable[..., Array | None]  # Takes the layer and the arguments. May decline, with None.
    formula: Callable[..., Array] | None = None  # Takes the same, and says what `fast` computes.
    stands_for: str = ""  # The formula in words, for the note that says why a kernel is not used.
    wanted: Callable[..., bool] = lambda layer, **_: True  # Takes the layer and the keywords.


def _on_first_use(file: str, function: str) -> Callable[..., Any]:
    """Returns a function of another file in this folder, which is imported when it is called."""
    module = f"{__package__}.{file}"
    return lambda *args, **kwargs: getattr(import_module(module), function)(*args, **kwargs)


def _params(layer: nn.Module) -> Any:
    return nn.unbox(layer.variables["params"])


def with_bias(rows: Array, bias: Array | None, shape: tuple[int, ...]) -> Array:
    rows = rows if bias is None else rows + cpu.repeated(rows, bias)
    return rows.reshape(*shape[:-1], rows.shape[-1])


def _bias(layer: Any) -> Array | None:
    return _params(layer)["bias"] if layer.use_bias else None


@kernel_for_each("row")
def fast_affine(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    x, kernel = promote_dtype(x, kernel.reshape(-1, kernel.shape[-1]))
    if x.ndim == 3 and x.shape[1] >= LONG_SEQUENCE:
        x = _on_first_use("fusion", "unfused")(x)
    return with_bias(cpu.matmul(x.reshape(-1, x.shape[-1]), kernel), bias, x.shape)


def _dense(layer: nn.Dense, x: Array) -> Array | None:
    kernel = _params(layer)["kernel"]
    usual = guard.only_sets(layer, "features", "use_bias")
    fits = kernel.shape == (x.shape[-1], layer.features)
    return fast_affine(x, kernel, _bias(layer)) if usual and fits else None


def _tied_output(layer: nn.Embed, x: Array) -> Array | None:
    usual = guard.only_sets(layer, "num_embeddings", "features")
    return fast_affine(x, layer.embedding.T) if usual else None


def _conv(layer: nn.Conv, x: Array) -> Array | None:
    if not guard.only_sets(layer, "features", "kernel_size", "strides", "padding", "use_bias"):
        return None
    kernel = _params(layer)["kernel"]
    size = kernel.shape[:2]
    if x.ndim != 4 or isinstance(layer.kernel_size, int):
        return None
    if kernel.shape != (*layer.kernel_size, x.shape[-1], layer.features) or kernel.ndim != 4:
        return None
    strides = (layer.strides or 1,) * 2 if isinstance(layer.strides, int | None) else layer.strides
    is_whole = not (x.shape[1] % size[0] or x.shape[2] % size[1])
    if tuple(strides) == size and is_whole and layer.padding in ("VALID", "SAME"):
        return fast_affine(cpu.patches(x, size), kernel, _bias(layer))
    if tuple(strides) != (1, 1) or layer.padding != "SAME" or not (size[0] % 2 and size[1] % 2):
        return None
    return _on_first_use("convolutions", "same_size")(*promote_dtype(x, kernel), _bias(layer))


@kernel_for_each("row")
def fast_layer_norm(x: Array, epsilon: float, scale: Array, bias: Array | None = None) -> Array:
    rows = cpu.standardize(x.reshape(-1, x.shape[-1]).astype(jnp.float32), epsilon)
    return with_bias(rows * scale[None], bias, x.shape).astype(jnp.result_type(x, scale))


def _layer_norm(layer: nn.LayerNorm, x: Array) -> Array | None:
    if not guard.only_sets(layer, "epsilon", "use_bias"):
        return None
    y = fast_layer_norm(x, layer.epsilon, _params(layer)["scale"], _bias(layer))
    # In post-norm blocks, XLA would compute all the earlier norms again for each later one.
    return y if getattr(layer.parent, "pre_norm", True) else _on_first_use("fusion", "stored")(y)


@kernel_for_each("row")
def fast_gelu(x: Array) -> Array:
    return cpu.gelu(x)


@kernel_for_each("row")
def fast_relu(x: Array) -> Array:
    """This ReLU is no faster than Flax's. It tells `unread.py` that rows are independent."""
    return nn.relu(x)


def _attention_for(query: Array, key: Array) -> Callable[..., Array]:
    if min(query.shape[1], key.shape[1]) < cpu.FEW_TOKENS:
        return cpu.attention
    from vit_jax.runtime.kernels import blockwise

    return blockwise.attention if blockwise.is_faster(query, key) else cpu.attention


@kernel_for_each("query")
def fast_attention(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    return _attention_for(query, key)(query, key, value, mask)


@kernel_for_each("biased query")
def fast_biased_attention(
    query: Array, key: Array, value: Array, bias: Array, mask: Array | None = None
) -> Array:
    return _attention_for(query, key)(query, key, value, mask, bias)


def attention_kernel(
    plain: Callable[..., Array | None], biased: Callable[..., Array] | None = None
) -> Kernel:
    def without_weights(layer: Attention, train: bool = False, **_: Any) -> bool:
        return not (train and layer.dropout) and not layer.is_mutable_collection("intermediates")

    def formula(layer: Attention, *inputs: Any, train: bool) -> Array:
        query, key, value, mask = inputs
        return formulas.attention(query, key, value, mask, layer.score_bias())

    def fast(layer: Attention, *inputs: Any, train: bool) -> Array | None:
        query, key, value, mask = inputs
        shares_keys = len({(len(x), x.shape[2]) for x in (query, key, value)}) > 1
        if shares_keys:  # Several heads or examples read one key, which the kernels cannot do.
            return None
        if (bias := layer.score_bias()) is None:
            return plain(query, key, value, mask)
        whole = bias.shape[1:] == (query.shape[2], query.shape[1], key.shape[1])
        return biased(query, key, value, bias, mask) if biased and whole else None

    equation = "softmax(Q K^T / sqrt(head_dim)) V"
    return Kernel(Attention, "attend", fast, formula, equation, without_weights)


def _of_input(function: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda layer, x: function(x)


def _activation(name: str, kernel: Callable[..., Array], formula: Callable[..., Array]) -> Kernel:
    def chosen(layer: Mlp, **_: Any) -> bool:
        return layer.activation == name

    return Kernel(Mlp, "activate", _of_input(kernel), _of_input(formula), name, chosen)


_max_pool = _of_input(_on_first_use("convolutions", "max_pool"))
_pool_formula = _of_input(formulas.max_pool)
_is_stem_layer = _on_first_use("convolutions", "is_stem_layer")

KERNELS: dict[str | None, list[Kernel]] = {
    "cpu": [
        Kernel(nn.Dense, "__call__", _dense),
        Kernel(nn.Embed, "attend", _tied_output),
        Kernel(nn.Conv, "__call__", _conv),
        Kernel(nn.LayerNorm, "__call__", _layer_norm),
        _activation("gelu", fast_gelu, formulas.gelu),
        _activation("relu", fast_relu, nn.relu),
        attention_kernel(fast_attention, fast_biased_attention),
        Kernel(nn.Module, "max_pool", _max_pool, _pool_formula, "2x2 maxima", _is_stem_layer),
    ],
    "gpu": [attention_kernel(_on_first_use("gpu", "fused_attention"))],
}


def platform_of(devices: Sequence[Any]) -> str:
    """Returns the key of `KERNELS` for these devices."""
    if devices[0].platform != "gpu":
        return devices[0].platform
    return "gpu" if _on_first_use("gpu", "has_fused_attention")(devices) else "gpu without cuDNN"
