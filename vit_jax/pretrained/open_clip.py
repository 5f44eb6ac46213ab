"""CLIP's image tower from OpenCLIP's file, which is the only safetensors of some timm models."""

import re
from pathlib import Path

import numpy as np

from vit_jax.pretrained.checkpoint import read_files
from vit_jax.workdir.metadata import Weights

WEIGHTS_FILE = "open_clip_model.safetensors"
# Each part of a name, with timm's word for it. A tower that timm built is a `trunk`.
_TIMM_WORDS = {
    r"^visual\.(trunk\.)?": "",
    "^conv1": "patch_embed.proj",
    "^ln_pre": "norm_pre",
    "^ln_post": "norm",
    r"^head\.proj": "head",
    r"^transformer\.resblocks": "blocks",
    r"\.ln_(\d)": r".norm\1",
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "c_fc": "fc1",
    "c_proj": "fc2",
}


def read_as_timm(folder: Path) -> Weights:
    """Returns the image tower's tensors, with the names and shapes that timm gives them."""
    tensors = {}
    for name, tensor in read_files(folder, [WEIGHTS_FILE], r"visual\.").items():
        for theirs, timms in _TIMM_WORDS.items():
            name = re.sub(theirs, timms, name)
        tensors[name] = tensor
    if "class_embedding" in tensors:
        tensors["cls_token"] = tensors.pop("class_embedding")[None, None]
        tensors["pos_embed"] = tensors.pop("positional_embedding")[None]
        tensors["head.weight"] = tensors.pop("proj").T
    if "head.weight" in tensors:
        tensors.setdefault("head.bias", np.zeros(len(tensors["head.weight"]), np.float32))
    return tensors
