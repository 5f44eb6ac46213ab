"""CLIP and SigLIP, as transformers saves them: a tower for images, and one for text."""

import dataclasses
import functools
import string
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.messages import InputError, cause_of
from vit_jax.models import EncoderBlock, ViT
from vit_jax.models.clip import ClipViT, QuickMlp
from vit_jax.models.text_tower import TextTower
from vit_jax.pretrained import processor
from vit_jax.pretrained.checkpoint import (
    NOTHING,
    ImportedCheckpoint,
    matched,
    read_safetensors,
    renamed,
    shapes_of,
    square,
    unsupported,
)
from vit_jax.pretrained.huggingface import ACTIVATIONS
from vit_jax.pretrained.processor import in_whole_patches
from vit_jax.workdir.metadata import Weights

KINDS = ("clip", "siglip")
TOKENIZER_FILES = ("spiece.model", "tokenizer.json")
OPTIONAL_FILES = (*processor.FILES, *TOKENIZER_FILES)
_TOWER = r"(?:vision|text)_model\."
_BLOCK = _TOWER + r"encoder\.layers\.(\d+)\."
_NAMES = {
    _TOWER + r"embeddings\.class_embedding": "cls_token",
    _TOWER + r"embeddings\.patch_embedding": "patches",
    _TOWER + r"embeddings\.token_embedding\.weight": "pieces/embedding",
    _TOWER + r"embeddings\.position_embedding\.weight": "positions",
    _TOWER + "pre_layrnorm": "first_norm",  # The library's own misspelling.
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
    """Returns the config of the "vision" or the "text" tower, with the library's defaults."""
    defaults = _SIGLIP
    if config["model_type"] == "clip":
        defaults = _CLIP | _CLIP_TEXT if name == "text" else _CLIP
    return defaults | config.get(f"{name}_config", {}) | config.get(f"{name}_config_dict", {})


def _blocks(tower: dict[str, Any]) -> dict[str, Any]:
    """Returns the module fields that both towers have."""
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
    known = [*ACTIVATIONS, *(["quick_gelu"] if config["model_type"] == "clip" else [])]
    for name in ("vision", "text"):
        if (activation := _tower(config, name)["hidden_act"]) not in known:
            raise unsupported(origin, f"its activation is {activation}")
    if any(name.endswith("Classification") for name in config.get("architectures", ())):
        raise unsupported(origin, "it is a classifier on the mean of a tower's tokens")


def read(folder: Path, config: dict[str, Any], origin: str) -> ImportedCheckpoint:
    tower = _tower(config, "vision")
    clip = config["model_type"] == "clip"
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
        kernels = np.split(tensors.pop("stacked_weight"), 3)
        biases = np.split(tensors.pop("stacked_bias"), 3)
        for name, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
            tensors[f"attention_pool/gather/{name}/kernel"] = np.ascontiguousarray(kernel.T)
            tensors[f"attention_pool/gather/{name}/bias"] = bias
        module = ViT(**fields, pool="attention")
    size = processor.sides(tower["image_size"])
    grid = (size[0] // module.patch_size, size[1] // module.patch_size)
    preprocessing = processor.read_preprocessing(folder, config["model_type"], size, origin)
    preprocessing = in_whole_patches(preprocessing, module.patch_size)
    text = Sentences(folder, _tower(config, "text"), clip, origin)
    absent = "patches/bias" if clip else NOTHING
    return ImportedCheckpoint(
        module, tensors, grid, preprocessing, [], spare=_SPARE, absent=absent, text=text
    )


@dataclasses.dataclass
class Sentences:
    """The text tower with its tokenizer. Its weights are read when it is first used."""

    folder: Path
    tower: dict[str, Any]
    is_clip: bool  # CLIP's scores go through a softmax, and SigLIP's each through a sigmoid.
    origin: str

    @functools.cached_property
    def scale_and_bias(self) -> tuple[float, float]:
        """Returns the two numbers in logit = scale * cosine(image, sentence) + bias."""
        tensors = read_safetensors(self.folder, "logit_")
        found = {name: float(x.item()) for name, x in tensors.items()}
        return float(np.exp(found["logit_scale"])), found.get("logit_bias", 0.0)

    @functools.cached_property
    def model(self) -> tuple[TextTower, Weights]:
        if not (tensors := renamed(read_safetensors(self.folder, "text_"), _NAMES)):
            raise InputError(f"{self.origin} was saved without its text tower.")
        tensors["positions"] = tensors["positions"][None]
        vocabulary = len(tensors["pieces/embedding"])
        outputs = tensors["project/kernel"].shape[1]
        module = TextTower(
            vocabulary, **_blocks(self.tower), projection=outputs, causal=self.is_clip
        )
        tokens = jax.numpy.zeros(tensors["positions"].shape[:2], np.int32)
        last = jax.numpy.zeros(1, np.int32)
        wanted = shapes_of(module.init, module.depth, tensors, self.origin, tokens, last)
        absent = "project/bias" if self.is_clip else NOTHING
        return module, matched(wanted, tensors, self.origin, _SPARE, absent)

    def embed(self, sentences: list[str]) -> np.ndarray:
        module, weights = self.model
        length = weights["params/positions"].shape[1]
        tokens, last = encode(self.folder, sentences, length, self.is_clip, self.origin)

        def each(variables: Any, *inputs: Any) -> jax.Array:
            def one(row: Any) -> Any:
                return module.apply(variables, row[0][None], row[1][None])[0]

            return jax.lax.map(one, inputs, batch_size=16)

        return np.asarray(jax.jit(each)(unflatten_dict(weights, sep="/"), tokens, last))


# Sentences as the tokens that CLIP's and SigLIP's text towers were trained on.


def encode(
    folder: Path, sentences: list[str], length: int, is_clip: bool, origin: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns padded tokens, and for each sentence the index of the token that is read out."""
    try:
        rows, padding = _pieces(folder, sentences, is_clip)
    except Exception as error:  # The libraries raise plain Exception and RuntimeError.
        raise InputError(
            f"To read text, {origin} needs an intact {' or '.join(TOKENIZER_FILES)}: "
            f"{cause_of(error)}"
        ) from error
    tokens = np.full((len(rows), length), padding, np.int32)
    for index, (sentence, row) in enumerate(zip(sentences, rows, strict=True)):
        if len(row) > length:
            raise InputError(
                f"{sentence[:60]!r} has {len(row)} word pieces, and {origin} reads up to {length}. "
                "Shorten it."
            )
        tokens[index, : len(row)] = row
    # CLIP reads the sentence's end mark. SigLIP reads the last index, even if that is padding.
    return tokens, np.array([len(row) - 1 if is_clip else length - 1 for row in rows], np.int32)


def _pieces(folder: Path, sentences: list[str], is_clip: bool) -> tuple[list[list[int]], int]:
    """Returns each sentence's tokens, and the padding token."""
    if (folder / "spiece.model").is_file():  # The first SigLIP saw no capitals and no punctuation.
        import sentencepiece

        pieces = sentencepiece.SentencePieceProcessor(
            model_proto=(folder / TOKENIZER_FILES[0]).read_bytes()
        )
        # SigLIP's makers read an underscore as a space. The transformers library joins the words.
        table = str.maketrans("_", " ", string.punctuation.replace("_", ""))
        bare = (sentence.lower().translate(table) for sentence in sentences)
        end = pieces.eos_id()
        return [[*pieces.encode(" ".join(text.split())), end] for text in bare], end
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # What a user types is text, whatever it looks like.
    return [tokenizer.encode(x if is_clip else x.lower()).ids for x in sentences], 0
