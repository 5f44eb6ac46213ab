"""The layers that `model.block`, `model.attention`, `model.mlp` and `model.norm` name."""

import functools
import inspect
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import models, own_code
from vit_jax.config.architecture_checks import attention_keys
from vit_jax.config.keys import ARCHITECTURE, changed, nest
from vit_jax.config.signatures import PARTS, part_keys
from vit_jax.messages import InputError, say
from vit_jax.models import Attention
from vit_jax.models.conventions import fields_of
from vit_jax.models.swiglu import SwiGlu


def layer_fields(model: ConfigDict, block_cls: Any) -> dict[str, Any]:
    """Returns the ViT's `block_cls` and `norm_cls`, where the config changes them.

    `block_cls` is the block that the model has if the config names no other.
    """
    options = attention_keys(model)
    fields: dict[str, Any] = {}
    inner: dict[str, Any] = {}
    if model.norm != "standard":
        fields["norm_cls"] = _part(model, "norm")
    if model.attention != "standard":
        inner["attention_cls"] = _part(model, "attention")
        if options and not issubclass(own_code.find(model.attention), Attention):
            raise InputError(
                f"For {', '.join(options)}, {model.attention} must subclass Attention."
            )
    if model.mlp != "standard":
        inner["mlp_cls"] = SwiGlu if model.mlp == "swiglu" else _part(model, "mlp")
    if model.block != "standard":
        inner = getattr(block_cls, "keywords", {}) | inner  # A pretrained block keeps its MLP.
        passed = ["attention_cls"] if options else []
        passed += ["norm_cls"] if "norm_cls" in fields else []
        fields["block_cls"] = _part(model, "block", *passed, **inner)
    elif inner:
        fields["block_cls"] = functools.partial(block_cls, **inner)
    return fields


def _part(model: ConfigDict, name: str, *passed: str, **inner: Any) -> Any:
    """Returns a user's class with its own keys' values, and checks that the model can build it.

    `passed` are the keywords that the model will pass beyond the usual ones.
    """
    key = f"model.{name}"
    part = PARTS[key]
    cls = own_code.find(model[name])
    own = [each.removeprefix("model.") for each in part_keys(key, cls)]
    fields = {field: model[field] for field in own} | inner
    keywords = (*part.keywords, *passed)
    whole = inspect.signature(cls)
    signature = whole.replace(parameters=[whole.parameters[field] for field in fields_of(cls)])
    try:
        signature.bind(*part.positional, **(dict.fromkeys(keywords) | fields))
    except TypeError as error:
        if not part.standard:
            raise InputError(f"{key}={model[name]} cannot be built ({error}).") from None
        standard = part.standard.__name__
        given = ", ".join([*part.positional, *(f"{keyword}=" for keyword in keywords)])
        raise InputError(
            f"{key}={model[name]} is built as {standard} is, with {given} ({error}). "
            f"Give it those fields, or make it a subclass of vit_jax.models.{standard}."
        ) from None
    return functools.partial(cls, **fields) if fields else cls


def without_unused_model_keys(values: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Leaves out the keys that describe a model, for a run that was given `module=`."""
    # The config's model is not built. Its `init` keys still apply, if the layers are ours.
    has_our_layers = isinstance(module, models.ViT | models.ResNet)
    unused = ("model.", "stem.") if has_our_layers else ARCHITECTURE
    if ignored := changed(nest(values), *unused):
        say(f"Note: with module=, the config's {', '.join(ignored)} are not used or recorded.")
    return {key: value for key, value in values.items() if not key.startswith(unused)}
