"""DINOv3's ViTs, as the transformers library saves them."""

import functools
from pathlib import Path
from typing import Any

from vit_jax.models import EncoderBlock, rope
from vit_jax.models.dinov3 import Dinov3ViT
from vit_jax.models.swiglu import SwiGlu
from vit_jax.pretrained import processor
from vit_jax.pretrained.checkpoint import (
    ImportedCheckpoint,
    read_safetensors,
    renamed,
    square,
    unsupported,
)
from vit_jax.pretrained.huggingface import ACTIVATIONS
from vit_jax.pretrained.processor import in_whole_patches

KINDS = ("dinov3_vit",)
OPTIONAL_FILES = processor.FILES
_BLOCK = r"(?:model\.)?layer\.(\d+)\."
_NAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.register_tokens": "register_tokens/tokens",
    r"embeddings\.patch_embeddings": "patches",
    _BLOCK + "norm1": r"block_\1/attn_norm",
    _BLOCK + r"attention\.q_proj": r"block_\1/attn/query",
    _BLOCK + r"attention\.k_proj": r"block_\1/attn/key",
    _BLOCK + r"attention\.v_proj": r"block_\1/attn/value",
    _BLOCK + r"attention\.o_proj": r"block_\1/attn/out",
    _BLOCK + r"layer_scale1\.lambda1": r"block_\1/attn_scale",
    _BLOCK + "norm2": r"block_\1/mlp_norm",
    _BLOCK + r"mlp\.gate_proj": r"block_\1/mlp/gate",
    _BLOCK + r"mlp\.up_proj": r"block_\1/mlp/expand",
    _BLOCK + r"mlp\.down_proj": r"block_\1/mlp/project",
    _BLOCK + r"layer_scale2\.lambda1": r"block_\1/mlp_scale",
    "norm": "norm",
}
_DEFAULTS: dict[str, Any] = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "image_size": 224,
    "patch_size": 16,
    "use_gated_mlp": False,
    "num_register_tokens": 0,
    "proj_bias": True,
    "mlp_bias": True,
}


def check(config: dict[str, Any], origin: str) -> None:
    config = _DEFAULTS | config
    activations = ("silu",) if config["use_gated_mlp"] else ACTIVATIONS
    if config["hidden_act"] not in activations:
        raise unsupported(origin, f"its activation is {config['hidden_act']}")
    if config["rope_theta"] != rope.BASE:
        raise unsupported(origin, f"its rotary positions have the base {config['rope_theta']}")


def read(folder: Path, config: dict[str, Any], origin: str) -> ImportedCheckpoint:
    config = _DEFAULTS | config
    gated = config["use_gated_mlp"]
    width = config["hidden_size"]
    module = Dinov3ViT(
        num_classes=0,
        patch_size=square(config["patch_size"], origin),
        width=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=config["intermediate_size"] / width * (1.5 if gated else 1),
        activation=ACTIVATIONS.get(config["hidden_act"], "gelu"),
        norm_eps=config["layer_norm_eps"],
        layer_scale=True,
        registers=config["num_register_tokens"],
        block_cls=functools.partial(EncoderBlock, mlp_cls=SwiGlu) if gated else EncoderBlock,
    )
    tensors = renamed(read_safetensors(folder), _NAMES)
    tensors = {name: x for name, x in tensors.items() if x.size}  # Zero registers are saved too.
    size = processor.sides(config["image_size"])
    grid = (size[0] // module.patch_size, size[1] // module.patch_size)
    unbiased = "attn/key"  # A pattern for the layers that have no bias.
    if not config["proj_bias"]:
        unbiased += "|attn/out"
    if not config["mlp_bias"]:
        unbiased += r"|mlp/\w+"
    preprocessing = processor.read_preprocessing(folder, config["model_type"], size, origin)
    return ImportedCheckpoint(
        module,
        tensors,
        grid,
        in_whole_patches(preprocessing, module.patch_size),
        class_names=[],
        spare=r"embeddings\.mask_token",
        absent=rf"block_\d+/({unbiased})/bias",
    )
