"""From the `model` and `stem` keys to a Flax module."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import models, own_code
from vit_jax.config.combinations import model_dimensions
from vit_jax.config.keys import default_config
from vit_jax.messages import InputError
from vit_jax.models import PRESETS, Attention, EncoderBlock, Mlp, ViT
from vit_jax.models.attention import MultiHeadAttention
from vit_jax.models.blocks import Block
from vit_jax.models.conventions import fields_of
from vit_jax.models.vit import VisionTransformer


def build_image_model(config: ConfigDict, num_classes: int) -> nn.Module:
    model = config.model
    if model.name == "resnet":
        return models.ResNet(num_classes, build_stem(config))
    cls = ViT if model.name == "vit" else own_code.find(model.name)
    if "num_classes" not in fields_of(cls):
        raise InputError(f"{model.name} needs a field num_classes: int, for its number of outputs.")
    fields = {name: model[name] for name in fields_of(cls) if name in model}
    if issubclass(cls, ViT):
        fields |= model_dimensions(config)
        fields["pool"] = "cls" if model.pool == "auto" else model.pool
        fields |= replaced_parts(config, fields_of(cls)["block_cls"].default)
    with own_code.blamed():
        module = cls(num_classes=num_classes, **fields)
    if isinstance(module, ViT):
        _require_vit_defaults_used(module)
        require_layer_defaults_used(module)
    return module


def build_stem(config: ConfigDict) -> Any:
    stem = config.stem
    residual_layers = stem.residual_layers or (0,) * len(stem.channels)
    return models.ConvStem(stem.channels, residual_layers, stem.norm, stem.whiten_stride)


def replaced_parts(config: ConfigDict, block_cls: Any) -> dict[str, Any]:
    """Returns the ViT's fields for the stem, block and norm that the config asks for, if any."""
    model = config.model
    fields = {"stem": build_stem(config)} if config.stem.channels else {}
    if {model.block, model.attention, model.mlp, model.norm} != {"standard"}:
        from vit_jax.config.own_parts import layer_fields

        fields |= layer_fields(model, block_cls)
    return fields


# The config fills in the ViT's fields, and the ViT fills in its layers'. A default that someone has
# changed there would have no effect, so the run is refused until the two agree.


def _usual_defaults() -> dict[str, Any]:
    without_key = {"norm_eps": 1e-6, "layer_scale": False}
    return default_config().model.to_dict() | PRESETS["B"] | {"pool": "cls"} | without_key


def _require_vit_defaults_used(vit: ViT) -> None:
    keys = default_config().model
    _require_used(ViT, {name: getattr(vit, name) for name in fields_of(ViT) if name in keys})
    for cls, name, usual in (
        (VisionTransformer, "block_cls", Block),
        (Block, "attention_cls", MultiHeadAttention),
    ):
        if fields_of(cls)[name].default is not usual:
            raise InputError(
                f"The edited default of {cls.__name__}.{name} would have no effect, since "
                f"models/options.py sets {name} again. Make the edit there."
            )


def require_layer_defaults_used(vit: ViT) -> None:
    names = ("width", "num_heads", "mlp_ratio", "activation", "norm_eps", "dropout", "drop_path")
    given = {name: getattr(vit, name) for name in (*names, "layer_scale")}
    given["hidden"] = round(vit.width * vit.mlp_ratio)
    block = _class_of(vit.block_cls)
    layers = [block]
    if isinstance(block, type) and issubclass(block, Block):
        chosen = getattr(vit.block_cls, "keywords", {})
        for name in ("attention_cls", "mlp_cls"):
            layers.append(_class_of(chosen.get(name, fields_of(block)[name].default)))
    for layer, standard in zip(layers, (EncoderBlock, Attention, Mlp), strict=False):
        if isinstance(layer, type) and issubclass(layer, standard):
            _require_used(layer, {x: given[x] for x in fields_of(standard) if x in given})


def _class_of(layer: Any) -> Any:
    return layer.func if isinstance(layer, functools.partial) else layer


def _require_used(cls: type, given: dict[str, Any]) -> None:
    usual = _usual_defaults()
    for name, value in given.items():
        default = fields_of(cls)[name].default
        if default not in (dataclasses.MISSING, usual.get(name), value):
            key = f"Add --config.model.{name}={default}"
            fix = key if name in default_config().model else "Set the ViT's fields to match"
            raise InputError(
                f"{cls.__name__}'s default {name}={default!r} would have no effect, since the "
                f"model is built with {name}={value!r}. {fix}, or undo that edit."
            )
