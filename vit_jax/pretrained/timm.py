"""ViT and DeiT as timm saves them."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, say
from vit_jax.models import ViT
from vit_jax.pretrained import checkpoint, imagenet
from vit_jax.pretrained.processor import IMAGENET_MEAN, IMAGENET_STD, in_whole_patches

# timm's config names an architecture and leaves its details to timm's code. We accept the plain
# architectures only. Variants such as CLIP's have the same tensors and compute something else.
_ARCHITECTURE = re.compile(r"(?:vit|deit)_(tiny|small|base|large|huge)(?:_distilled)?_patch\d+_\d+")
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
_KNOWN_ARGUMENTS = {
    *("img_size", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "qkv_bias"),
    *("num_classes", "init_values", "dynamic_img_size", "dynamic_img_pad", "strict_img_size"),
    # The remaining arguments matter only in training.
    *("drop_rate", "drop_path_rate", "attn_drop_rate", "pos_drop_rate", "proj_drop_rate"),
    *("patch_drop_rate", "weight_init", "fix_init"),
}
_PLAIN_VALUES: dict[str, Any] = {"global_pool": "token", "in_chans": 3, "reg_tokens": 0}
_PLAIN_VALUES |= {"pos_embed": "learn"}
_PLAIN_VALUES |= dict.fromkeys(("class_token", "final_norm", "proj_bias"), True)
_PLAIN_VALUES |= dict.fromkeys(("pre_norm", "fc_norm", "qk_norm", "no_embed_class"), False)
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
        raise checkpoint.unsupported(origin, f"its architecture is {config['architecture']!r}")
    arguments = config.get("model_args", {})
    for name, plain in _PLAIN_VALUES.items():
        if (value := (config | arguments).get(name, plain)) != plain:
            raise checkpoint.unsupported(origin, f"its {name} is {value!r}")
    if unknown := arguments.keys() - _KNOWN_ARGUMENTS - _PLAIN_VALUES.keys():
        raise checkpoint.unsupported(origin, f"it sets the model_args {', '.join(sorted(unknown))}")


def read(folder: Path, config: dict[str, Any], origin: str) -> checkpoint.ImportedCheckpoint:
    # The transformers library may save its wrapper's name before timm's.
    rules = {rf"(?:timm_model\.)?{theirs}": ours for theirs, ours in _NAMES.items()}
    tensors = checkpoint.renamed(checkpoint.read_safetensors(folder), rules)
    checkpoint.split_fused(tensors, "qkv", ("query", "key", "value"))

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
    size = tuple(options["input_size"][1:])
    rows, columns = np.broadcast_to(arguments.get("img_size", size), 2).tolist()
    grid = (rows // patch_size, columns // patch_size)
    if not arguments.get("dynamic_img_size"):
        size = (rows, columns)
    elif "img_size" not in arguments:  # The positions are a square of any size.
        side = math.isqrt(tensors["positions"].shape[1] - len(module.learned))
        grid = (side, side)
    preprocessing = in_whole_patches(_preprocessing(options, size, origin), patch_size)
    if arguments.get("dynamic_img_pad") and any(preprocessing.trim):
        raise checkpoint.unsupported(origin, "it pads its images to whole patches")
    names = _class_names(config, options, module.num_classes, origin)
    problem = config.get("problem_type")
    return checkpoint.ImportedCheckpoint(
        module, tensors, grid, preprocessing, names, problem, antialias=True
    )


def _preprocessing(options: dict[str, Any], size: tuple[int, int], origin: str) -> Preprocessing:
    mode = options.get("crop_mode", "center")
    fraction = options.get("crop_pct") or 0.875
    if mode == "border" or fraction > 1:
        what = f"it pads its images (crop_mode={mode}, crop_pct={fraction})"
        raise checkpoint.unsupported(origin, what)
    return Preprocessing(
        size,
        resize="squash" if mode == "squash" else "crop",
        crop_fraction=fraction,
        interpolation=options.get("interpolation", "bicubic"),
        mean=tuple(np.broadcast_to(options.get("mean", IMAGENET_MEAN), 3).tolist()),
        std=tuple(np.broadcast_to(options.get("std", IMAGENET_STD), 3).tolist()),
        rounding="timm",
    )


def _class_names(
    config: dict[str, Any], options: dict[str, Any], count: int, origin: str
) -> list[str]:
    # The pretrained_cfg describes the weights that training began with, whose head may be gone.
    same_head = options.get("num_classes", count) == count
    inherited = options.get("label_names") or options.get("labels") or []
    fits = len(inherited) == count or (isinstance(inherited, dict) and same_head)
    names = config.get("label_names") or config.get("id2label") or (inherited if fits else [])
    if isinstance(names, dict):
        names = [names.get(str(number), number) for number in range(count)]
    if names and count:
        if len(names) != count:
            raise InputError(
                f"{origin} has {len(names):,} label_names for {count:,} classes. "
                "Correct its config.json."
            )
        return checkpoint.distinct(names)
    tag = options.get("tag", "")
    one_label = config.get("problem_type") in (None, "single_label_classification")
    has_imagenet_head = count == imagenet.CLASSES and same_head and one_label
    if has_imagenet_head and re.search(r"in1k(_\d+)?$", tag):
        say(f"{origin} does not name its classes. Its tag, {tag}, says they are ImageNet-1k's.")
        return imagenet.class_names(origin)
    return checkpoint.numbered_classes(count, origin)
