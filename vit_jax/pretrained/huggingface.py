"""ViT, DeiT and DINOv2 as the transformers library saves them."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.messages import say
from vit_jax.models import ViT
from vit_jax.pretrained.foreign import (
    Foreign,
    distinct,
    read_safetensors,
    renamed,
    square,
    unsupported,
)
from vit_jax.workdir.metadata import read_json

_BODY = r"(?:vit\.|deit\.|dinov2\.)?"
_BLOCK = _BODY + r"encoder\.layer\.(\d+)\."
_NAMES = {
    _BODY + r"embeddings\.cls_token": "cls_token",
    _BODY + r"embeddings\.distillation_token": "distill_token",
    _BODY + r"embeddings\.position_embeddings": "positions",
    _BODY + r"embeddings\.patch_embeddings\.projection": "patches",
    _BLOCK + r"(?:layernorm_before|norm1)": r"block_\1/attn_norm",
    _BLOCK + r"attention\.attention\.(query|key|value)": r"block_\1/attn/\2",
    _BLOCK + r"attention\.output\.dense": r"block_\1/attn/out",
    _BLOCK + r"layer_scale1\.lambda1": r"block_\1/attn_scale",
    _BLOCK + r"(?:layernorm_after|norm2)": r"block_\1/mlp_norm",
    _BLOCK + r"(?:intermediate\.dense|mlp\.fc1)": r"block_\1/mlp/expand",
    _BLOCK + r"(?:output\.dense|mlp\.fc2)": r"block_\1/mlp/project",
    _BLOCK + r"layer_scale2\.lambda1": r"block_\1/mlp_scale",
    _BODY + "layernorm": "norm",
    "(?:cls_)?classifier": "head",
    "distillation_classifier": "distill_head",
}
_SPARE = _BODY + r"(pooler\.|embeddings\.(mask_token|position_ids)|decoder\.)"
OPTIONAL_FILES = ("preprocessor_config.json",)
_ACTIVATIONS = {"gelu": "gelu", "gelu_python": "gelu", "relu": "relu"} | dict.fromkeys(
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
    if config.get("model_type") not in ("vit", "deit", "dinov2"):
        raise unsupported(origin, f"its architecture is {config.get('model_type')!r}")
    if config["hidden_act"] not in _ACTIVATIONS or config["use_swiglu_ffn"]:
        activation = "SwiGLU" if config["use_swiglu_ffn"] else config["hidden_act"]
        raise unsupported(origin, f"its activation is {activation}")
    if config["num_channels"] != 3:
        raise unsupported(origin, f"it takes pictures of {config['num_channels']} channel(s)")


def read(folder: Path, config: dict[str, Any], origin: str) -> Foreign:
    kind = config["model_type"]
    dino = kind == "dinov2"
    config = _CONFIG_DEFAULTS | {"layer_norm_eps": 1e-6 if dino else 1e-12} | config
    tensors = renamed(read_safetensors(folder), _NAMES)
    classes = len(tensors.get("head/bias", ()))
    if kind == "deit" and classes and "distill_head/bias" not in tensors:
        # It has the token and one head. Ours averages two heads: twice that one, and zero.
        for part in ("kernel", "bias"):
            tensors[f"distill_head/{part}"] = np.zeros_like(tensors[f"head/{part}"])
            tensors[f"head/{part}"] = 2 * tensors[f"head/{part}"]
    width = config["hidden_size"]
    module = ViT(
        num_classes=classes,
        patch_size=square(config.get("patch_size", 14 if dino else 16), origin),
        width=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=float(config["mlp_ratio"]) if dino else config["intermediate_size"] / width,
        pool="cls+mean" if dino else "cls",
        activation=_ACTIVATIONS[config["hidden_act"]],
        norm_eps=config["layer_norm_eps"],
        layer_scale=dino,
        distill_token=kind == "deit",
    )
    rows, columns = _sides(config["image_size"])
    grid = (rows // module.patch_size, columns // module.patch_size)
    # Not label2id, which has no room for two classes of one name.
    names = [config["id2label"].get(str(number), f"LABEL_{number}") for number in range(classes)]
    preprocessing = _preprocessing(folder, (rows, columns), origin)
    problem = config.get("problem_type")
    return Foreign(module, tensors, grid, preprocessing, distinct(names), problem, _SPARE)


def _preprocessing(folder: Path, size: tuple[int, int], origin: str) -> Preprocessing:
    file = folder / "preprocessor_config.json"
    if not file.is_file():
        say(f"Warning: {origin} has no {file.name}. Assuming ViT's: squashed, and from -1 to 1.")
    options = read_json(file) if file.is_file() else {}
    resized: Any = options.get("size") or size
    by_short_side = isinstance(resized, dict) and "shortest_edge" in resized
    resized = _sides(resized["shortest_edge"] if by_short_side else resized)
    cropped = options.get("do_center_crop", "crop_size" in options)
    size = _sides(options["crop_size"]) if cropped else resized

    # Their (pixels * factor - mean) / std is our (pixels / 255 - mean / gain) / (std / gain).
    gain = 255 * (options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1)
    mean, std = options.get("image_mean", 0.5), options.get("image_std", 0.5)
    mean, std = (mean, std) if options.get("do_normalize", True) else (0.0, 1.0)
    return Preprocessing(
        size,
        resize="crop" if by_short_side else "squash",
        crop_fraction=min(size[0] / resized[0], 1.0),
        interpolation=Image.Resampling(options.get("resample", 2)).name.lower(),
        mean=tuple((np.broadcast_to(mean, 3) / gain).tolist()),
        std=tuple((np.broadcast_to(std, 3) / gain).tolist()),
    )


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
