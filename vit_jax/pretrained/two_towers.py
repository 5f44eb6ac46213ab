"""CLIP and SigLIP, as transformers saves them: a tower for pictures, and one for text."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.messages import InputError
from vit_jax.models import EncoderBlock, ModernViT, ViT
from vit_jax.models.clip import ClipViT, QuickMlp
from vit_jax.models.text_tower import TextTower
from vit_jax.pretrained import captions, processor
from vit_jax.pretrained.foreign import (
    Foreign,
    matched,
    read_safetensors,
    renamed,
    shapes_of,
    square,
    unsupported,
)
from vit_jax.pretrained.huggingface import ACTIVATIONS
from vit_jax.workdir.metadata import Weights

KINDS = ("clip", "siglip")
OPTIONAL_FILES = (*processor.FILES, *captions.FILES)
_TOWER = r"(?:vision|text)_model\."
_BLOCK = _TOWER + r"encoder\.layers\.(\d+)\."
_NAMES = {
    _TOWER + r"embeddings\.class_embedding": "cls_token",
    _TOWER + r"embeddings\.patch_embedding": "patches",
    _TOWER + r"embeddings\.token_embedding\.weight": "pieces/embedding",
    _TOWER + r"embeddings\.position_embedding\.weight": "positions",
    _TOWER + "pre_layrnorm": "first_norm",  # So the library spells it.
    _BLOCK + "layer_norm1": r"block_\1/attn_norm",
    _BLOCK + r"self_attn\.q_proj": r"block_\1/attn/query",
    _BLOCK + r"self_attn\.k_proj": r"block_\1/attn/key",
    _BLOCK + r"self_attn\.v_proj": r"block_\1/attn/value",
    _BLOCK + r"self_attn\.out_proj": r"block_\1/attn/out",
    _BLOCK + "layer_norm2": r"block_\1/mlp_norm",
    _BLOCK + r"mlp\.fc1": r"block_\1/mlp/expand",
    _BLOCK + r"mlp\.fc2": r"block_\1/mlp/project",
    _TOWER + "(?:post_layernorm|final_layer_norm)": "norm",
    r"(?:visual_projection|text_projection|text_model\.head)": "project",
    _TOWER + r"head\.probe": "attention_pool/token",
    _TOWER + r"head\.attention\.in_proj_(weight|bias)": r"stacked_\1",
    _TOWER + r"head\.attention\.out_proj": "attention_pool/gather/out",
    _TOWER + r"head\.layernorm": "attention_pool/norm",
    _TOWER + r"head\.mlp\.fc1": "attention_pool/mlp/expand",
    _TOWER + r"head\.mlp\.fc2": "attention_pool/mlp/project",
}
_SPARE = _TOWER + r"embeddings\.position_ids"
# What the library takes for a key that a file leaves out.
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_BASE |= {"num_hidden_layers": 12, "image_size": 224}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "patch_size": 16}
_CLIP_TEXT = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}


def _tower(config: dict[str, Any], name: str) -> dict[str, Any]:
    clip = config["model_type"] == "clip"
    defaults = (_CLIP | (_CLIP_TEXT if name == "text" else {})) if clip else _SIGLIP
    return defaults | config.get(f"{name}_config", {}) | config.get(f"{name}_config_dict", {})


def _blocks(tower: dict[str, Any]) -> dict[str, Any]:
    quick = tower["hidden_act"] == "quick_gelu"
    return {
        "width": tower["hidden_size"],
        "depth": tower["num_hidden_layers"],
        "num_heads": tower["num_attention_heads"],
        "mlp_ratio": tower["intermediate_size"] / tower["hidden_size"],
        "activation": ACTIVATIONS.get(tower["hidden_act"], "quick_gelu"),
        "norm_eps": tower["layer_norm_eps"],
        "block_cls": functools.partial(EncoderBlock, mlp_cls=QuickMlp) if quick else EncoderBlock,
    }


def check(config: dict[str, Any], origin: str) -> None:
    known = [*ACTIVATIONS, *["quick_gelu"] * (config["model_type"] == "clip")]
    for name in ("vision", "text"):
        if (activation := _tower(config, name)["hidden_act"]) not in known:
            raise unsupported(origin, f"its activation is {activation}")
    if any(name.endswith("Classification") for name in config.get("architectures", ())):
        raise unsupported(origin, "it is a classifier on the mean of a tower's tokens")


def read(folder: Path, config: dict[str, Any], origin: str) -> Foreign:
    tower, clip = _tower(config, "vision"), config["model_type"] == "clip"
    tensors = renamed(read_safetensors(folder, "(?!text_|logit_)"), _NAMES)
    tensors["positions"] = tensors["positions"][None]
    fields: Any = _blocks(tower) | {
        "num_classes": 0,
        "patch_size": square(tower["patch_size"], origin),
    }
    module: ViT
    if clip:
        tensors["cls_token"] = tensors["cls_token"][None, None]
        module = ClipViT(**fields, projection=tensors["project/kernel"].shape[1])
    else:
        kernels, biases = (np.split(tensors.pop(f"stacked_{x}"), 3) for x in ("weight", "bias"))
        for name, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
            tensors[f"attention_pool/gather/{name}/kernel"] = np.ascontiguousarray(kernel.T)
            tensors[f"attention_pool/gather/{name}/bias"] = bias
        module = ModernViT(**fields, pool="attention")
    size = processor.sides(tower["image_size"])
    grid = (size[0] // module.patch_size, size[1] // module.patch_size)
    preprocessing = processor.read_preprocessing(folder, config["model_type"], size, origin)
    preprocessing = preprocessing.in_whole_patches(module.patch_size)
    text = Sentences(folder, _tower(config, "text"), clip, origin)
    absent = "patches/bias" if clip else "(?!)"
    return Foreign(module, tensors, grid, preprocessing, [], spare=_SPARE, absent=absent, text=text)


@dataclasses.dataclass
class Sentences:
    """The text side. Its weights are read when it is first used."""

    folder: Path
    tower: dict[str, Any]
    is_clip: bool  # CLIP's scores go through a softmax, and SigLIP's each through a sigmoid.
    origin: str

    @functools.cached_property
    def scale_and_bias(self) -> tuple[float, float]:
        """A logit is the cosine of a picture and a sentence, times the first, plus the second."""
        found = {
            name: float(x.item()) for name, x in read_safetensors(self.folder, "logit_").items()
        }
        return float(np.exp(found["logit_scale"])), found.get("logit_bias", 0.0)

    @functools.cached_property
    def model(self) -> tuple[TextTower, Weights]:
        if not (tensors := renamed(read_safetensors(self.folder, "text_"), _NAMES)):
            raise InputError(f"{self.origin} was saved without its text tower.")
        tensors["positions"] = tensors["positions"][None]
        vocabulary, outputs = len(tensors["pieces/embedding"]), tensors["project/kernel"].shape[1]
        module = TextTower(
            vocabulary, **_blocks(self.tower), projection=outputs, causal=self.is_clip
        )
        inputs = np.zeros(tensors["positions"].shape[:2], np.int32), np.zeros(1, np.int32)
        wanted = shapes_of(
            module.init, module.depth, tensors, self.origin, *map(jax.numpy.array, inputs)
        )
        absent = "project/bias" if self.is_clip else "(?!)"
        return module, matched(wanted, tensors, self.origin, _SPARE, absent)

    def embed(self, sentences: list[str]) -> np.ndarray:
        module, weights = self.model
        length = weights["params/positions"].shape[1]
        tokens, last = captions.encode(self.folder, sentences, length, self.is_clip, self.origin)

        def each(variables: Any, *inputs: Any) -> jax.Array:
            def one(row: Any) -> Any:
                return module.apply(variables, row[0][None], row[1][None])[0]

            return jax.lax.map(one, inputs, batch_size=16)

        return np.asarray(jax.jit(each)(unflatten_dict(weights, sep="/"), tokens, last))
