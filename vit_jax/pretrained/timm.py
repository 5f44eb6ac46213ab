"""ViTs as timm saves them. `timm_architectures.py` has the table of those that we take."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError, say
from vit_jax.models import EncoderBlock, ViT
from vit_jax.models.clip import ClipViT, QuickMlp
from vit_jax.models.norm_places import NormPlacesViT
from vit_jax.models.swiglu import SwiGlu
from vit_jax.pretrained import checkpoint, imagenet, open_clip
from vit_jax.pretrained.processor import IMAGENET_MEAN, IMAGENET_STD, in_whole_patches
from vit_jax.pretrained.timm_architectures import Arguments, arguments_of
from vit_jax.workdir.metadata import Weights

OPTIONAL_FILES = ()
# The `model_args` that may have any value.
_FREE_ARGUMENTS = {
    *("img_size", "embed_dim", "num_heads", "qkv_bias", "pre_norm", "final_norm"),
    *("dynamic_img_size", "dynamic_img_pad", "strict_img_size"),
    # The weights show these.
    *("patch_size", "depth", "mlp_ratio", "num_classes", "init_values"),
    *("class_token", "reg_tokens", "no_embed_class", "fc_norm"),
    # These matter only in training.
    *("drop_rate", "drop_path_rate", "attn_drop_rate", "pos_drop_rate", "proj_drop_rate"),
    *("patch_drop_rate", "weight_init", "fix_init"),
}
# With no pooling, timm returns every token. Virchow, which is saved so, is used by "cls+mean".
_POOLS = {"token": "cls", "avg": "mean", "map": "attention", "": "cls+mean"}
_LIMITED_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "global_pool": tuple(_POOLS),
    "act_layer": ("gelu", "gelu_tanh", "quick_gelu", "relu"),
    "in_chans": (3,),
    "pos_embed": ("learn",),
    "proj_bias": (True,),
    "qk_norm": (False,),
    "pool_include_prefix": (False,),
}
# UNI2-h's card, and not its config, says how it differs from its architecture.
_HEADS_BY_WIDTH = {("vit_giant_patch14_224", 1536): 24}
_SMALLEST_CLIP_PROJECTION = 512
_REGISTERS = "register_tokens/tokens"
_BLOCK = r"blocks\.(\d+)\."
_NAMES = {
    "(cls_token|norm|head)": r"\1",
    "dist_token": "distill_token",
    "reg_token": _REGISTERS,
    "head_dist": "distill_head",
    "pos_embed": "positions",
    r"patch_embed\.proj": "patches",
    "norm_pre": "first_norm",
    "fc_norm": "pooled_norm",
    _BLOCK + "norm1": r"block_\1/attn_norm",
    _BLOCK + r"attn\.qkv": r"block_\1/attn/qkv",
    _BLOCK + r"attn\.proj": r"block_\1/attn/out",
    _BLOCK + r"(?:ls1\.gamma|gamma_1)": r"block_\1/attn_scale",
    _BLOCK + r"(?:ls2\.gamma|gamma_2)": r"block_\1/mlp_scale",
    _BLOCK + "norm2": r"block_\1/mlp_norm",
    _BLOCK + r"mlp\.fc1": r"block_\1/mlp/expand",
    _BLOCK + r"mlp\.fc2": r"block_\1/mlp/project",
    r"attn_pool\.latent": "attention_pool/token",
    r"attn_pool\.q": "attention_pool/gather/query",
    r"attn_pool\.kv": "attention_pool/gather/kv",
    r"attn_pool\.proj": "attention_pool/gather/out",
    r"attn_pool\.norm": "attention_pool/norm",
    r"attn_pool\.mlp\.fc1": "attention_pool/mlp/expand",
    r"attn_pool\.mlp\.fc2": "attention_pool/mlp/project",
}


def check(config: dict[str, Any], origin: str) -> None:
    arguments = _arguments(config, origin)
    for name, allowed in _LIMITED_ARGUMENTS.items():
        if name in arguments and arguments[name] not in allowed:
            raise checkpoint.unsupported(origin, f"its {name} is {arguments[name]!r}")
    unknown = config.get("model_args", {}).keys() - _FREE_ARGUMENTS - _LIMITED_ARGUMENTS.keys()
    if unknown:
        raise checkpoint.unsupported(origin, f"it sets the model_args {', '.join(sorted(unknown))}")


def _arguments(config: dict[str, Any], origin: str) -> Arguments:
    """Returns the architecture's arguments, with the config's own in their place."""
    at_top_level = {name: config[name] for name in _LIMITED_ARGUMENTS if name in config}
    usual = arguments_of(config["architecture"], origin)
    return usual | at_top_level | config.get("model_args", {})


def read(folder: Path, config: dict[str, Any], origin: str) -> checkpoint.ImportedCheckpoint:
    arguments = _arguments(config, origin)
    tensors = _tensors(folder)
    if arguments["global_pool"] == "" and "head/bias" in tensors:
        raise checkpoint.unsupported(origin, "its head classifies each token")

    options = config.get("pretrained_cfg", config)
    patch_size = len(tensors["patches/kernel"])
    # A model made for another size may still carry the input_size of its architecture.
    input_size = tuple(options["input_size"][1:])
    built_size = tuple(np.broadcast_to(arguments.get("img_size", input_size), 2).tolist())
    size = input_size if arguments.get("dynamic_img_size") else built_size
    preprocessing = in_whole_patches(_preprocessing(options, size, origin), patch_size)
    if arguments.get("dynamic_img_pad") and any(preprocessing.trim):
        raise checkpoint.unsupported(origin, "it pads its images to whole patches")

    grid = _learned_grid(
        tensors, (built_size[0] // patch_size, built_size[1] // patch_size), origin
    )
    _arrange_tokens(tensors, grid, arguments["global_pool"])
    if _head_is_a_projection(tensors, config, arguments):
        tensors["project/kernel"] = tensors.pop("head/kernel")
        del tensors["head/bias"]
    module = _module(tensors, arguments, _num_heads(tensors, config, arguments, origin))
    if module.pool == "attention" and module.block_cls is not EncoderBlock:
        raise checkpoint.unsupported(origin, "it has attention pooling beside another kind of MLP")

    absent = ["patches/bias"] if arguments["pre_norm"] else []
    if not arguments["qkv_bias"]:
        absent.append(r"block_\d+/attn/(query|key|value)/bias")
    return checkpoint.ImportedCheckpoint(
        module,
        tensors,
        grid,
        preprocessing,
        _class_names(config, options, module.num_classes, origin),
        config.get("problem_type"),
        absent="|".join(absent) or checkpoint.NOTHING,
        antialias=True,
    )


def _tensors(folder: Path) -> Weights:
    """Reads the weights, and gives them our names."""
    if (folder / open_clip.WEIGHTS_FILE).is_file() and not checkpoint.weight_files(folder):
        tensors = open_clip.read_as_timm(folder)
    else:
        tensors = checkpoint.read_safetensors(folder)
    # The transformers library may save its wrapper's name before timm's.
    rules = {rf"(?:timm_model\.)?{theirs}": ours for theirs, ours in _NAMES.items()}
    tensors = checkpoint.renamed(tensors, rules)
    checkpoint.split_fused(tensors, "qkv", ("query", "key", "value"))
    checkpoint.split_fused(tensors, "kv", ("key", "value"))
    return tensors


def _module(tensors: Weights, arguments: Arguments, num_heads: int) -> ViT:
    """Returns the model that has these tensors. A gated MLP's fused layer is split in them."""
    patch_size, _, _, width = tensors["patches/kernel"].shape
    depth = sum(name.endswith("attn_norm/scale") for name in tensors)
    pool = _POOLS[arguments["global_pool"]]
    hidden = len(tensors["block_0/mlp/project/kernel"])
    fields: dict[str, Any] = {
        "num_classes": len(tensors.get("head/bias", ())),
        "patch_size": patch_size,
        "width": width,
        "depth": depth,
        "num_heads": num_heads,
        "mlp_ratio": hidden / width,
        "pool": "mean" if pool == "cls+mean" and "cls_token" not in tensors else pool,
        "activation": arguments["act_layer"],
        "norm_eps": arguments["norm_eps"],
        "layer_scale": "block_0/attn_scale" in tensors,
        "distill_token": "distill_token" in tensors,
        "registers": tensors[_REGISTERS].shape[1] if _REGISTERS in tensors else 0,
    }
    if len(tensors["block_0/mlp/expand/bias"]) == 2 * hidden:  # timm's `SwiGLUPacked`.
        for name in [name for name in tensors if re.match(r"block_\d+/mlp/expand/", name)]:
            tensors[name.replace("expand", "packed")] = tensors.pop(name)
        checkpoint.split_fused(tensors, "packed", ("gate", "expand"))
        fields["mlp_ratio"] = 1.5 * hidden / width  # `SwiGlu` keeps two thirds of that width.
        fields["block_cls"] = functools.partial(EncoderBlock, mlp_cls=SwiGlu)
    elif arguments["act_layer"] == "quick_gelu":
        fields["block_cls"] = functools.partial(EncoderBlock, mlp_cls=QuickMlp)

    if "project/kernel" in tensors:
        return ClipViT(**fields, projection=tensors["project/kernel"].shape[1])
    last_norm = "pooled" if "pooled_norm/scale" in tensors else "tokens"
    if not arguments["final_norm"]:
        last_norm = "nothing"
    if arguments["pre_norm"] or last_norm != "tokens":
        return NormPlacesViT(
            **fields, norm_before_blocks=arguments["pre_norm"], last_norm=last_norm
        )
    return ViT(**fields)


def _num_heads(tensors: Weights, config: dict[str, Any], arguments: Arguments, origin: str) -> int:
    """Returns the number of heads. The weights do not show it, so the config must describe them."""
    width = tensors["patches/kernel"].shape[-1]
    if width == arguments["embed_dim"] or "num_heads" in config.get("model_args", {}):
        return arguments["num_heads"]
    if heads := _HEADS_BY_WIDTH.get((config["architecture"], width)):
        return heads
    raise InputError(
        f"{origin} has a width of {width}, and its config describes a model with a width of "
        f"{arguments['embed_dim']}, so its number of heads is unknown. Put that number in its "
        'config.json, as "model_args": {"num_heads": N}.'
    )


def _head_is_a_projection(tensors: Weights, config: dict[str, Any], arguments: Arguments) -> bool:
    """Says whether the head is CLIP's projection, which timm stores as classes with no bias."""
    is_clip = (
        arguments["pre_norm"] and arguments["global_pool"] == "token" and "norm/scale" in tensors
    )
    bias = tensors.get("head/bias", np.zeros(0))
    has_names = "label_names" in config or "id2label" in config
    return is_clip and len(bias) >= _SMALLEST_CLIP_PROJECTION and not bias.any() and not has_names


# timm puts all its learned tokens before the patches, with or without positions.


def _learned_tokens(tensors: Weights) -> dict[str, int]:
    """Counts the tokens of each kind that are no patches, in timm's order."""
    names = ("cls_token", "distill_token", _REGISTERS)
    return {name: tensors[name].shape[1] for name in names if name in tensors}


def _learned_grid(tensors: Weights, described: tuple[int, int], origin: str) -> tuple[int, int]:
    """Returns the grid that the positions were learned for: the config's, or else a square."""
    rows = tensors["positions"].shape[1]
    patch_counts = {rows, rows - sum(_learned_tokens(tensors).values())}
    if math.prod(described) in patch_counts:
        return described
    sides = [side for side in range(1, math.isqrt(rows) + 1) if side**2 in patch_counts]
    if len(sides) != 1:
        raise InputError(
            f"{origin} has {rows} positions, which do not fit {described[0]}x{described[1]} "
            'patches. Put its image size in its config.json, as "model_args": {"img_size": [H, W]}.'
        )
    return sides[0], sides[0]


def _arrange_tokens(tensors: Weights, grid: tuple[int, int], global_pool: str) -> None:
    """Gives the learned tokens our layout, which computes the same since attention sees a set.

    Our class token always has a row in the positions. Our registers have none, so each gets its
    position added to it. A class token that the head does not read is one more register.
    """
    counts = _learned_tokens(tensors)
    positions = tensors["positions"]
    missing_rows = sum(counts.values()) + math.prod(grid) - positions.shape[1]
    positions = np.pad(positions, ((0, 0), (missing_rows, 0), (0, 0)))
    *of_tokens, of_patches = np.split(
        positions, np.cumsum(list(counts.values()), dtype=int), axis=1
    )

    is_class_token_read = global_pool in ("token", "")
    kept_rows = []
    registers = []
    for name, rows in zip(counts, of_tokens, strict=True):
        if name == _REGISTERS or (name == "cls_token" and not is_class_token_read):
            registers.append(tensors.pop(name) + rows)
        else:
            kept_rows.append(rows)
    tensors["positions"] = np.concatenate([*kept_rows, of_patches], axis=1)
    if registers:
        tensors[_REGISTERS] = np.concatenate(registers, axis=1)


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
