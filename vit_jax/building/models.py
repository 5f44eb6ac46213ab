"""From the `model` and `stem` keys to a Flax module, with any parts of the user's own."""

import functools
import inspect
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.building.combinations import model_dimensions, modern_keys, placed_keys
from vit_jax.config import default_config
from vit_jax.config.own_keys import own_fields
from vit_jax.messages import InputError, say
from vit_jax.models import (
    PRESETS,
    Attention,
    ConvStem,
    EncoderBlock,
    Mlp,
    ModernViT,
    ResNet,
    ViT,
    specs,
)
from vit_jax.models.swiglu import SwiGlu


def build_image_model(config: ConfigDict, num_classes: int) -> nn.Module:
    model = config.model
    if model.name == "resnet":
        return ResNet(num_classes, _stem(config))
    modern = modern_keys(config) if "size" in model else []
    cls = own_code.find(model.name) if model.name != "vit" else ModernViT if modern else ViT
    # A ViT of the user's own may have a field of the same name, and then means its own by it.
    its_own = tuple(f"model.{name}=" for name in specs.fields_of(cls) if name != "pool")
    modern = [key for key in modern if not key.startswith(its_own)]
    if modern and not issubclass(cls, ModernViT):
        raise InputError(
            f"For {', '.join(modern)}, {model.name} must subclass vit_jax.models.ModernViT."
        )
    if "num_classes" not in specs.fields_of(cls):
        raise InputError(f"{model.name} needs a field num_classes: int, for its number of outputs.")
    fields = {name: model[name] for name in specs.fields_of(cls) if name in model}
    if issubclass(cls, ViT):
        fields |= model_dimensions(config) | {"pool": model.pool.replace("auto", "cls")}
        fields |= {"stem": _stem(config)} if config.stem.channels else {}
        fields |= _block(model, specs.fields_of(cls)["block_cls"].default)
    _warn_of_edited_defaults(fields if issubclass(cls, ViT) else {})
    with own_code.blamed():
        return cls(num_classes=num_classes, **fields)


def _warn_of_edited_defaults(fields: dict[str, Any]) -> None:
    """The config sets these fields, so an edit to their defaults would be lost in silence."""
    usual = default_config().model.to_dict() | {"pool": "cls"} | PRESETS["B"]
    for name, field in specs.fields_of(ModernViT).items():
        if name in usual and name in fields and field.default not in (usual[name], fields[name]):
            say(
                f"Warning: the config's model.{name} gives {fields[name]!r}, and goes before the "
                f"ViT's default of {field.default!r}. Add --config.model.{name}={field.default}."
            )


def _stem(config: ConfigDict) -> ConvStem:
    stem = config.stem
    residual_layers = stem.residual_layers or (0,) * len(stem.channels)
    return ConvStem(stem.channels, residual_layers, stem.norm, stem.whiten_stride)


def _block(model: ConfigDict, default: Any) -> dict[str, Any]:
    inner: dict[str, Any] = {}
    if model.attention != "standard":
        inner["attention_cls"] = _part(model, "attention", Attention, "width, num_heads, dropout")
    if model.mlp == "swiglu":
        inner["mlp_cls"] = SwiGlu
    elif model.mlp != "standard":
        inner["mlp_cls"] = _part(model, "mlp", Mlp, "hidden, activation, dropout")
    if model.block != "standard":
        given = "num_heads, mlp_ratio, activation, norm_eps, dropout=, drop_path=, layer_scale="
        given += ", attention_cls=" * bool(placed_keys(model))
        return {"block_cls": _part(model, "block", EncoderBlock, given, **inner)}
    return {"block_cls": functools.partial(default, **inner)} if inner else {}


def _part(model: ConfigDict, key: str, base: type, given: str, **more: Any) -> Any:
    """`given` are the arguments that the model builds this part with. Keywords end in "="."""
    cls, names = own_code.find(model[key]), given.split(", ")
    fields = own_fields(cls, model, base) | more
    keywords = {name[:-1]: None for name in names if name.endswith("=")}
    whole = inspect.signature(cls)
    signature = whole.replace(parameters=[whole.parameters[n] for n in specs.fields_of(cls)])
    try:
        signature.bind(*names[: len(names) - len(keywords)], **keywords, **fields)
    except TypeError as error:
        raise InputError(
            f"model.{key}={model[key]} is built as {base.__name__} is, with {given} ({error}). "
            f"Give it those fields, or make it a subclass of vit_jax.models.{base.__name__}."
        ) from None
    return functools.partial(cls, **fields) if fields else cls
