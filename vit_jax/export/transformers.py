"""A classifier as a folder for the transformers library, as its ViT or its DINOv2."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from PIL import Image
from scipy import special

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.files import write_whole
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError
from vit_jax.models import ViT
from vit_jax.models.conventions import fields_of
from vit_jax.pretrained import import_checkpoint
from vit_jax.workdir.metadata import Weights, write_json

_FREE = {"num_classes", "patch_size", "width", "depth", "num_heads", "mlp_ratio", "activation"}
_FREE |= {"norm_eps", "dropout", "drop_path", "layer_scale", "whiten", "pool"}
_FREE |= {"registers", "patch_dropout"}
_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "relu": "relu"}
_PROBLEMS = {"multi_label": "multi_label_classification"}
_PROBLEMS |= dict.fromkeys(("classification", "semi_supervised"), "single_label_classification")
# For each of our layers, its names in the library's ViT and in its DINOv2.
_NAMES = {
    "cls_token": ("embeddings.cls_token",) * 2,
    "register_tokens/tokens": ("embeddings.register_tokens",) * 2,
    "positions": ("embeddings.position_embeddings",) * 2,
    "patches": ("embeddings.patch_embeddings.projection",) * 2,
    "norm": ("layernorm",) * 2,
    "attn_norm": ("layernorm_before", "norm1"),
    **{f"attn/{x}": (f"attention.attention.{x}",) * 2 for x in ("query", "key", "value")},
    "attn/out": ("attention.output.dense",) * 2,
    "attn_scale": ("", "layer_scale1.lambda1"),
    "mlp_norm": ("layernorm_after", "norm2"),
    "mlp/expand": ("intermediate.dense", "mlp.fc1"),
    "mlp/project": ("output.dense", "mlp.fc2"),
    "mlp_scale": ("", "layer_scale2.lambda1"),
}


def write_transformers(model: Any, folder: Path) -> str:
    if not isinstance(model, Classifier):
        raise _refusal("a translation model")
    model.require_head()
    vit: Any = model.module
    registers = getattr(vit, "registers", 0)
    dino = isinstance(vit, ViT) and bool(vit.layer_scale or registers or vit.pool == "cls+mean")
    if obstacles := list(_obstacles(model, dino)):
        raise _refusal(", ".join(obstacles))
    kind = "dinov2" if dino else "vit"
    if registers:
        kind = "dinov2_with_registers"
    folder.mkdir()
    tensors = dict(_renamed(_completed(model.weights, vit, dino), kind))
    write_whole(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
    write_json(folder / "config.json", _config(model, kind))
    write_json(folder / "preprocessor_config.json", _processor(model.preprocessing))

    read = import_checkpoint(str(folder))
    shape = (2, *read.preprocessing.size, 3)
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with jax.default_matmul_precision("highest"):
        ours = model.outputs(pixels)
    images = np.asarray(read.preprocessing.normalize(jax.numpy.asarray(pixels)))
    theirs = fixed_vit(read.module, read.tensors, images)
    gap = np.abs(ours - theirs).max()
    if not gap <= 1e-3 * max(1, np.abs(ours).max()):
        raise _refusal(f"the edits to this model's code, which move its logits by {gap:.2g}")
    return f"its logits by the library's equations match ours to within {gap:.1e}"


def _refusal(what: str) -> InputError:
    return InputError(f"transformers cannot express {what}. Use --format=onnx or safetensors.")


def _obstacles(model: Classifier, dino: bool) -> Iterator[str]:
    """Yields each part of the model that the library cannot express."""
    vit: Any = model.module
    fit = model.preprocessing
    if type(vit) is not ViT:
        yield f"a {type(vit).__name__}"
        return
    for name, field in fields_of(vit).items():
        if name not in _FREE and (value := getattr(vit, name)) != field.default:
            yield {
                "head_blocks": "a head that reads several blocks (linear_probe's reads the last)",
                "head_grid": "a head that reads a grid",
                "stem": "a convolutional stem",
                "block_cls": "its own block, attention or MLP",
            }.get(name, f"model.{name}={value}")
    if "cls" not in vit.pool:
        yield f"model.pool={vit.pool}"
    if dino and (vit.mlp_ratio % 1 or fit.size[0] != fit.size[1]):
        yield "a DINOv2 whose images are not square, or whose mlp_ratio is not whole"
    if model.metadata.task not in _PROBLEMS:
        yield f"task={model.metadata.task}"
    if fit.resize == "pad" or (fit.resize == "crop" and fit.size[0] != fit.size[1]):
        yield f"data.resize={fit.resize} to {fit.size[0]}x{fit.size[1]}"
    if fit.rounding != "transformers":
        yield f"{fit.rounding}'s way of rounding the crop"
    if any(fit.trim):
        yield "an image size that is not in whole patches"
    if fit.values:
        yield "the reading of channels that are not 8-bit RGB"
    if fit.bit_depth:
        yield f"data.bit_depth={fit.bit_depth}"


def _completed(weights: Weights, vit: ViT, dino: bool) -> Weights:
    """Folds whitening into the patches, and gives DINOv2's extra weights neutral values."""
    params = {n.removeprefix("params/"): x for n, x in weights.items() if n.startswith("params/")}
    if vit.whiten:
        kernel = params["patches/kernel"]
        folded = weights["constants/whiten/matrix"] @ kernel.reshape(-1, vit.width)
        params["patches/kernel"] = folded.reshape(kernel.shape)
    if dino:
        missing = 2 * vit.width - len(params["head/kernel"])
        params["head/kernel"] = np.pad(params["head/kernel"], ((0, missing), (0, 0)))
        scales = (f"block_{n}/{x}_scale" for n in range(vit.depth) for x in ("attn", "mlp"))
        params = dict.fromkeys(scales, np.ones(vit.width, np.float32)) | params
    return params


def _renamed(params: Weights, kind: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the parameters with the library's names and in PyTorch's layout."""
    if kind != "vit":
        yield f"{kind}.embeddings.mask_token", np.zeros_like(params["cls_token"][0])
    for name, array in params.items():
        found: Any = re.fullmatch(r"(?:block_(\d+)/)?(.+?)(?:/(kernel|scale|bias))?", name)
        block, layer, part = found.groups()
        if layer != "head" and layer not in _NAMES:
            raise _refusal(f"the parameter {name}")
        inside = f"{kind}." + (f"encoder.layer.{block}." if block else "")
        if layer == "head":
            theirs = "classifier"
        else:
            in_vit, in_dino = _NAMES[layer]
            theirs = inside + (in_vit if kind == "vit" else in_dino)
        if part == "kernel":
            array = array.transpose(-1, -2, *range(array.ndim - 2))
        suffix = {"bias": ".bias", None: ""}.get(part, ".weight")
        yield theirs + suffix, np.ascontiguousarray(array, np.float32)


def _config(model: Classifier, kind: str) -> dict[str, Any]:
    vit: Any = model.module
    rows, columns = model.preprocessing.size
    families = {"vit": "ViT", "dinov2": "Dinov2", "dinov2_with_registers": "Dinov2WithRegisters"}
    wide = {"intermediate_size": round(vit.width * vit.mlp_ratio)}
    return {
        "architectures": [f"{families[kind]}ForImageClassification"],
        "model_type": kind,
        "image_size": rows if rows == columns else [rows, columns],
        "patch_size": vit.patch_size,
        "hidden_size": vit.width,
        "num_hidden_layers": vit.depth,
        "num_attention_heads": vit.num_heads,
        **(wide if kind == "vit" else {"mlp_ratio": int(vit.mlp_ratio)}),
        **({"num_register_tokens": vit.registers} if "registers" in kind else {}),
        "hidden_act": _ACTIVATIONS[vit.activation],
        "layer_norm_eps": vit.norm_eps,
        "problem_type": _PROBLEMS[model.metadata.task],
        "id2label": {str(number): name for number, name in enumerate(model.class_names)},
        "label2id": {name: number for number, name in enumerate(model.class_names)},
    }


def _processor(fit: Preprocessing) -> dict[str, Any]:
    height = int(fit.size[0] / fit.crop_fraction + 1e-6)
    width = int(fit.size[1] / fit.crop_fraction + 1e-6)
    size = {"shortest_edge": height} if fit.resize == "crop" else {"height": height, "width": width}
    return {
        "image_processor_type": "BitImageProcessor",  # The library's plainest one that can crop.
        "size": size,
        "resample": int(Image.Resampling[fit.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": {"height": fit.size[0], "width": fit.size[1]},
        "image_mean": fit.mean,
        "image_std": fit.std,
    }


# The equations of another library's ViT, which no edit to `models/` changes.
#
# Only the weights are exported, so the model's code must still compute these equations.


_FUNCTIONS = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def fixed_vit(sizes: ViT, params: Weights, images: np.ndarray) -> np.ndarray:
    def dense(x: np.ndarray, name: str) -> np.ndarray:
        return x @ params[f"{name}/kernel"].reshape(x.shape[-1], -1) + params[f"{name}/bias"]

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + sizes.norm_eps)
        return x * params[f"{name}/scale"] + params[f"{name}/bias"]

    def logits(image: np.ndarray) -> np.ndarray:
        side = sizes.patch_size
        heads = sizes.num_heads
        grid = image.reshape(len(image) // side, side, -1, side, 3).swapaxes(1, 2)
        x = np.r_[params["cls_token"][0], dense(grid.reshape(-1, 3 * side**2), "patches")]
        x = x + params["positions"][0]
        count = len(x)  # The class token and the patches, without any registers.
        if "register_tokens/tokens" in params:
            x = np.r_[x, params["register_tokens/tokens"][0]]
        for block in (f"block_{index}" for index in range(sizes.depth)):
            y = norm(x, f"{block}/attn_norm")
            query, key, value = (
                dense(y, f"{block}/attn/{name}").reshape(len(x), heads, -1).swapaxes(0, 1)
                for name in ("query", "key", "value")
            )
            y = special.softmax(query @ key.mT * query.shape[-1] ** -0.5, axis=-1) @ value
            y = dense(y.swapaxes(0, 1).reshape(x.shape), f"{block}/attn/out")
            x = x + y * params.get(f"{block}/attn_scale", 1)
            y = dense(norm(x, f"{block}/mlp_norm"), f"{block}/mlp/expand")
            y = dense(_FUNCTIONS[sizes.activation](y), f"{block}/mlp/project")
            x = x + y * params.get(f"{block}/mlp_scale", 1)
        x = norm(x, "norm")
        pooled = np.r_[x[0], x[1:count].mean(0)] if "mean" in sizes.pool else x[0]
        return dense(pooled, "head")

    return np.stack([logits(image) for image in images])
