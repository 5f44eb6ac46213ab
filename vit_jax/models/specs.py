"""A module as plain data and back, so that a stored model can be rebuilt without running code."""

import dataclasses
import re
from typing import Any

import flax.linen as nn

from vit_jax.models.resnet import ResNet
from vit_jax.models.stems import ConvStem
from vit_jax.models.transformer import Transformer
from vit_jax.models.vit import ViT

Spec = dict[str, Any]

_MODULES: dict[str, type[nn.Module]] = {
    cls.__name__: cls for cls in (ViT, ResNet, ConvStem, Transformer)
}
CUSTOM = "custom"


def to_spec(module: nn.Module) -> Spec:
    """The module's class name and fields. A caller's own module is described, but not stored."""
    if type(module) not in _MODULES.values():
        description = re.sub(r" at 0x\w+", "", " ".join(repr(module).split()))
        return {"module": CUSTOM, "description": description.replace("# attributes ", "")}
    spec: Spec = {"module": type(module).__name__}
    for field in dataclasses.fields(module):
        if field.name not in ("parent", "name"):
            value = getattr(module, field.name)
            spec[field.name] = to_spec(value) if isinstance(value, nn.Module) else value
    return spec


def from_spec(spec: Spec) -> nn.Module:
    def revive(value: Any) -> Any:
        if isinstance(value, dict):
            return from_spec(value)
        return tuple(value) if isinstance(value, list) else value

    fields = {name: revive(value) for name, value in spec.items() if name != "module"}
    return _MODULES[spec["module"]](**fields)


def token_stride(vit: ViT) -> int:
    """How many pixels apart the patch tokens are."""
    return vit.patch_size * (vit.stem.stride if vit.stem else 1)


def patch_grid(vit: ViT, image_size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of patch tokens."""
    stride = token_stride(vit)
    return image_size[0] // stride, image_size[1] // stride
