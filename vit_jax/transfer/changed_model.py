"""A pretrained model's architecture, changed by the `model` keys that a config sets."""

from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config import architecture
from vit_jax.config.combinations import model_dimensions
from vit_jax.messages import InputError
from vit_jax.models import EncoderBlock, ViT
from vit_jax.models.conventions import fields_of
from vit_jax.transfer.config import architecture_changes


def changed_model(config: ConfigDict, start: Any) -> nn.Module:
    """Returns a module like `start`, with each `model` key that is not at its default."""
    asked = [key.partition("=")[0] for key in architecture_changes(config)]
    if not asked:
        return start
    model = config.model
    fields = {name: getattr(start, name) for name in fields_of(start)}
    cls = own_code.find(model.name) if own_code.is_reference(model.name) else type(start)
    stays_a_vit = model.name != "resnet" and isinstance(start, ViT) and issubclass(cls, ViT)
    if not stays_a_vit:
        if "model.name" in asked:  # Another kind of model gets the weights whose names fit.
            return architecture.build_image_model(config, start.num_classes)
        if lacking := [key for key in asked if key.removeprefix("model.") not in fields]:
            raise InputError(f"init_from is no ViT, and has no {', '.join(lacking)}. Leave it out.")
    if "model.size" in asked:
        fields |= model_dimensions(config)
    names = [key.removeprefix("model.") for key in asked]
    fields |= {name: model[name] for name in names if name in fields_of(cls)}
    if issubclass(cls, ViT):
        if not issubclass(cls, type(start)):
            raise InputError(f"For init_from, {model.name} must subclass {type(start).__name__}.")
        own = fields_of(cls)  # A subclass's own block and norm replace the pretrained ones.
        if own["block_cls"].default is not EncoderBlock:
            fields["block_cls"] = own["block_cls"].default
        if own["norm_cls"].default is not nn.LayerNorm:
            fields["norm_cls"] = own["norm_cls"].default
        fields |= architecture.replaced_parts(config, start.block_cls)
    with own_code.blamed():
        module = cls(**fields)
    if isinstance(module, ViT):
        architecture.require_layer_defaults_used(module)
    return module
