"""ViT and DeiT as timm saves them."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.models import ViT
from vit_jax.pretrained import foreign

# timm's config names an architecture and leaves its details to timm's code. These are the plain
# ones. Variants such as CLIP's have the same tensors and compute something else.
_ARCHITECTURE = re.compile(r"(?:vit|deit)_(tiny|small|base|large|huge)(?:_distilled)?_patch\d+_\d+")
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
_KNOWN_ARGUMENTS = {
    *("img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "qkv_bias"),
    *("num_classes", "drop_rate", "drop_path_rate", "attn_drop_rate", "init_values"),
}
_PLAIN_VALUES = {"global_pool": "token", "in_chans": 3}
OPTIONAL_FILES = ()
_BLOCK = r"blocks\.(\d+)\."
_NAMES = {
    "(cls_token|norm|head)": r"\1",
    "dist_token": "distill_token",
    "head_dist": "distill_head",
    "pos_embed": "positions",
    r"patch_embed\.proj": "patches",
    _BLOCK + "norm1": r"block_\1/attn_norm",
    _BLOCK + r"attn\.qkv": r"block_\1/attn/qkv",
    _BLOCK + r"attn\.proj": r"block_\1/attn/out",
    _BLOCK + r"(?:ls1\.gamma|gamma_1)": r"block_\1/attn_scale",
    _BLOCK + r"(?:ls2\.gamma|gamma_2)": r"block_\1/mlp_scale",
    _BLOCK + "norm2": r"block_\1/mlp_norm",
    _BLOCK + r"mlp\.fc1": r"block_\1/mlp/expand",
    _BLOCK + r"mlp\.fc2": r"block_\1/mlp/project",
}


def check(config: dict[str, Any], origin: str) -> None:
    if not _ARCHITECTURE.fullmatch(config["architecture"]):
        raise foreign.unsupported(origin, f"its architecture is {config['architecture']!r}")
    arguments = config.get("model_args", {})
    for name, plain in _PLAIN_VALUES.items():
        if (value := (config | arguments).get(name, plain)) != plain:
            raise foreign.unsupported(origin, f"its {name} is {value!r}")
    if unknown := arguments.keys() - _KNOWN_ARGUMENTS - _PLAIN_VALUES.keys():
        raise foreign.unsupported(origin, f"it sets the model_args {', '.join(sorted(unknown))}")


def read(folder: Path, config: dict[str, Any], origin: str) -> foreign.Foreign:
    tensors = foreign.renamed(foreign.read_safetensors(folder), _NAMES)
    for name in [name for name in tensors if "/qkv/" in name]:
        parts = zip(("query", "key", "value"), np.split(tensors.pop(name), 3, -1), strict=True)
        tensors |= {name.replace("qkv", part): np.ascontiguousarray(x) for part, x in parts}

    patch_size, _, _, width = tensors["patches/kernel"].shape
    usual_heads = _HEADS[config["architecture"].split("_")[1]]
    arguments = config.get("model_args", {})
    module = ViT(
        num_classes=len(tensors.get("head/bias", ())),
        patch_size=patch_size,
        width=width,
        depth=sum(name.endswith("attn_norm/scale") for name in tensors),
        num_heads=arguments.get("num_heads", usual_heads),
        mlp_ratio=len(tensors["block_0/mlp/expand/bias"]) / width,
        layer_scale="block_0/attn_scale" in tensors,
        distill_token="distill_token" in tensors,
    )
    options = config.get("pretrained_cfg", config)
    # A model made for another size still carries the input_size of its architecture.
    rows, columns = np.broadcast_to(
        arguments.get("img_size", options["input_size"][1:]), 2
    ).tolist()
    preprocessing = Preprocessing(
        (rows, columns),
        resize="squash" if options.get("crop_mode") == "squash" else "crop",
        crop_fraction=rows / math.floor(rows / min(options.get("crop_pct", 0.875), 1)),
        interpolation=options.get("interpolation", "bicubic"),
        mean=tuple(options["mean"]),
        std=tuple(options["std"]),
    )
    names = config.get("label_names") or foreign.numbered_classes(module.num_classes, origin)
    if isinstance(names, dict):
        names = [names.get(str(number), number) for number in range(module.num_classes)]
    grid = (rows // patch_size, columns // patch_size)
    return foreign.Foreign(module, tensors, grid, preprocessing, foreign.distinct(names))
