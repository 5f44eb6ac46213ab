"""The `.npz` files of google-research/vision_transformer."""

import math
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError
from vit_jax.models import ViT
from vit_jax.pretrained import imagenet
from vit_jax.pretrained.checkpoint import ImportedCheckpoint, numbered_classes, unsupported

_NAMES = {
    "^cls$": "cls_token",
    "^embedding/": "patches/",
    "^Transformer/posembed_input/pos_embedding": "positions",
    "^Transformer/encoder_norm": "norm",
    "^Transformer/encoderblock": "block",
    "LayerNorm_0": "attn_norm",
    r"MultiHeadDotProductAttention_\d": "attn",
    "LayerNorm_[12]": "mlp_norm",
    r"MlpBlock_\d/Dense_0": "mlp/expand",
    r"MlpBlock_\d/Dense_1": "mlp/project",
}


def read(path: Path) -> ImportedCheckpoint:
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
            theirs = {name: archive[name].astype(np.float32, copy=False) for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Download it again.") from error
    if "conv_root/kernel" in theirs:
        raise unsupported(str(path), "it is a hybrid with a ResNet-50 stem")
    if "Transformer/posembed_input/pos_embedding" not in theirs:
        raise unsupported(str(path), "it has no ViT's position embedding")

    tensors = {}
    for name, tensor in theirs.items():
        for pattern, ours in _NAMES.items():
            name = re.sub(pattern, ours, name)
        tensors[name] = tensor
    width, num_heads, _ = tensors["block_0/attn/query/kernel"].shape
    # Google's attention weights have an axis of heads, which ours fold into the width.
    for name in [name for name in tensors if "/attn/" in name]:
        tensors[name] = tensors[name].reshape((width, width) if name.endswith("kernel") else width)

    # The ImageNet-21k files have a head of zeros, which would call every class equally likely.
    has_head = np.any(tensors.get("head/kernel", 0))
    classes = len(tensors["head/bias"]) if has_head else 0
    module = ViT(
        num_classes=classes,
        patch_size=len(tensors["patches/kernel"]),
        width=width,
        depth=sum(name.endswith("attn_norm/scale") for name in tensors),
        num_heads=num_heads,
        mlp_ratio=len(tensors["block_0/mlp/expand/bias"]) / width,
        head="mlp" if classes and "pre_logits/kernel" in tensors else "linear",
        activation="gelu_tanh",
    )
    side = math.isqrt(tensors["positions"].shape[1] - 1)
    pixels = side * module.patch_size
    preprocessing = Preprocessing((pixels, pixels), "squash", interpolation="bilinear")
    # The file holds no class names, but Google names its files and folders after the dataset.
    on_imagenet = classes == imagenet.CLASSES and "imagenet2012" in path.parent.name + path.name
    return ImportedCheckpoint(
        module,
        tensors,
        (side, side),
        preprocessing,
        imagenet.class_names(str(path)) if on_imagenet else numbered_classes(classes, str(path)),
        spare="(head|pre_logits)/",
    )
