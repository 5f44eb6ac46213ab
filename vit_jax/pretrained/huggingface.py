"""ViT, DeiT, MAE's encoder, and DINOv2 with or without registers, as transformers saves them."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.models import EncoderBlock, ViT
from vit_jax.models.swiglu import SwiGlu
from vit_jax.pretrained import processor
from vit_jax.pretrained.checkpoint import (
    ImportedCheckpoint,
    distinct,
    read_safetensors,
    renamed,
    split_fused,
    square,
    unsupported,
)
from vit_jax.pretrained.processor import in_whole_patches

_BODY = r"(?:vit\.|deit\.|dinov2\.|dinov2_with_registers\.)?"
_BLOCK = _BODY + r"encoder\.layer\.(\d+)\."
_NAMES = {
    _BODY + r"embeddings\.cls_token": "cls_token",
    _BODY + r"embeddings\.distillation_token": "distill_token",
    _BODY + r"embeddings\.register_tokens": "register_tokens/tokens",
    _BODY + r"embeddings\.position_embeddings": "positions",
    _BODY + r"embeddings\.patch_embeddings\.projection": "patches",
    _BLOCK + r"(?:layernorm_before|norm1)": r"block_\1/attn_norm",
    _BLOCK + r"attention\.attention\.(query|key|value)": r"block_\1/attn/\2",
    _BLOCK + r"attention\.output\.dense": r"block_\1/attn/out",
    _BLOCK + r"layer_scale1\.lambda1": r"block_\1/attn_scale",
    _BLOCK + r"(?:layernorm_after|norm2)": r"block_\1/mlp_norm",
    _BLOCK + r"(?:intermediate\.dense|mlp\.fc1)": r"block_\1/mlp/expand",
    _BLOCK + r"(?:output\.dense|mlp\.fc2|mlp\.weights_out)": r"block_\1/mlp/project",
    _BLOCK + r"mlp\.weights_in": r"block_\1/mlp/gate_and_expand",
    _BLOCK + r"layer_scale2\.lambda1": r"block_\1/mlp_scale",
    _BODY + "layernorm": "norm",
    "(?:cls_)?classifier": "head",
    "distillation_classifier": "distill_head",
}
_SPARE = _BODY + r"(pooler\.|embeddings\.(mask_token|position_ids)|decoder\.)"
KINDS = ("vit", "deit", "vit_mae", "dinov2", "dinov2_with_registers")
OPTIONAL_FILES = processor.FILES
ACTIVATIONS = {"gelu": "gelu", "gelu_python": "gelu", "relu": "relu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"
)
# What the library takes for a key that a file leaves out.
_CONFIG_DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "intermediate_size": 3072,
    "mlp_ratio": 4,
    "image_size": 224,
    "num_channels": 3,
    "use_swiglu_ffn": False,
    "id2label": {},
}


def check(config: dict[str, Any], origin: str) -> None:
    config = _CONFIG_DEFAULTS | config
    if config.get("model_type") not in KINDS:
        raise unsupported(origin, f"its architecture is {config.get('model_type')!r}")
    if config["hidden_act"] not in ACTIVATIONS and not _is_gated(config):
        raise unsupported(origin, f"its activation is {config['hidden_act']}")
    if config["num_channels"] != 3:
        raise unsupported(origin, f"it takes images of {config['num_channels']} channel(s)")


def _is_gated(config: dict[str, Any]) -> bool:
    return config["model_type"].startswith("dinov2") and config["use_swiglu_ffn"]


def read(folder: Path, config: dict[str, Any], origin: str) -> ImportedCheckpoint:
    kind = config["model_type"]
    dino = kind.startswith("dinov2")
    config = _CONFIG_DEFAULTS | {"layer_norm_eps": 1e-6 if dino else 1e-12} | config
    wanted = r"(?!decoder\.)" if kind == "vit_mae" else ""  # MAE's decoder is not needed.
    tensors = renamed(read_safetensors(folder, wanted), _NAMES)
    classes = len(tensors.get("head/bias", ()))
    if kind == "deit" and classes and "distill_head/bias" not in tensors:
        # This DeiT has a distillation token but one head. Our ViT averages two heads, so the
        # first is doubled and the second is zero.
        for part in ("kernel", "bias"):
            tensors[f"distill_head/{part}"] = np.zeros_like(tensors[f"head/{part}"])
            tensors[f"head/{part}"] = 2 * tensors[f"head/{part}"]
    width = config["hidden_size"]
    mlp_ratio = float(config["mlp_ratio"]) if dino else config["intermediate_size"] / width
    gated = _is_gated(config)
    if gated:
        split_fused(tensors, "gate_and_expand", ("gate", "expand"))
        # Both SwiGLUs keep two thirds of the hidden width. DINOv2 rounds up to a multiple of 8.
        hidden = (int(width * mlp_ratio) * 2 // 3 + 7) // 8 * 8
        mlp_ratio = 1.5 * hidden / width
    registers = config.get("num_register_tokens", 4) if kind == "dinov2_with_registers" else 0
    if not registers:
        tensors = {name: x for name, x in tensors.items() if x.size}
    module = ViT(
        registers=registers,
        num_classes=classes,
        patch_size=square(config.get("patch_size", 14 if kind == "dinov2" else 16), origin),
        width=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=mlp_ratio,
        pool="cls+mean" if dino else "cls",
        activation="gelu" if gated else ACTIVATIONS[config["hidden_act"]],
        norm_eps=config["layer_norm_eps"],
        layer_scale=dino,
        distill_token=kind == "deit",
        block_cls=functools.partial(EncoderBlock, mlp_cls=SwiGlu) if gated else EncoderBlock,
    )
    rows, columns = processor.sides(config["image_size"])
    grid = (rows // module.patch_size, columns // module.patch_size)
    # The names come from id2label, since label2id cannot hold two classes of one name.
    names = [config["id2label"].get(str(number), f"LABEL_{number}") for number in range(classes)]
    preprocessing = processor.read_preprocessing(folder, kind, (rows, columns), origin)
    preprocessing = in_whole_patches(preprocessing, module.patch_size)
    problem = config.get("problem_type")
    antialias = kind == "dinov2_with_registers"
    return ImportedCheckpoint(
        module, tensors, grid, preprocessing, distinct(names), problem, _SPARE, antialias=antialias
    )
