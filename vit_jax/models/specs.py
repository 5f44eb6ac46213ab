"""A module as plain data and back, so that a stored model can be rebuilt without running code."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from vit_jax.models.attention import Attention
from vit_jax.models.blocks import EncoderBlock, Mlp
from vit_jax.models.clip import ClipViT, QuickMlp
from vit_jax.models.dinov3 import Dinov3ViT
from vit_jax.models.modern import ModernViT
from vit_jax.models.resnet import ResNet
from vit_jax.models.stems import ConvStem
from vit_jax.models.swiglu import SwiGlu
from vit_jax.models.transformer import Transformer
from vit_jax.models.vit import ViT

Spec = dict[str, Any]

_MODULES: dict[str, type[nn.Module]] = {
    cls.__name__: cls
    for cls in (
        *(ViT, ModernViT, ClipViT, Dinov3ViT, ResNet, ConvStem, Transformer),
        *(EncoderBlock, Attention, Mlp, SwiGlu, QuickMlp),
    )
}
CUSTOM = "custom"


def fields_of(module: Any) -> dict[str, dataclasses.Field[Any]]:
    """Of a module or its class, without the two that Flax adds."""
    return {f.name: f for f in dataclasses.fields(module) if f.name not in ("parent", "name")}


class _NotData(Exception):
    pass


def to_spec(module: nn.Module, name_of: Callable[[type], str | None] = lambda _: None) -> Spec:
    """The module's class and fields. `name_of` names the classes that are not this package's.

    A module that cannot be rebuilt from names and numbers is described, but not stored.
    """

    def name(cls: Any) -> str:
        if found := cls.__name__ if cls in _MODULES.values() else name_of(cls):
            return found
        raise _NotData

    def data(value: Any) -> Any:
        if isinstance(value, nn.Module):
            spec = {"module": name(type(value))}
            for key, field in fields_of(value).items():
                try:
                    spec[key] = data(getattr(value, key))
                except _NotData:  # Such as an initialiser. The class has it, if it is the default.
                    if getattr(value, key) is not field.default:
                        raise
            return spec
        if isinstance(value, functools.partial) and not value.args:
            return {"class": name(value.func)} | {k: data(v) for k, v in value.keywords.items()}
        if isinstance(value, type):
            return {"class": name(value)}
        if isinstance(value, tuple | list):
            return tuple(map(data, value))
        if isinstance(value, bool | int | float | str | None):
            return value
        raise _NotData

    try:
        return data(module)
    except _NotData:
        description = re.sub(r" at 0x\w+", "", " ".join(repr(module).split()))
        return {"module": CUSTOM, "description": description.replace("# attributes ", "")}


def same_description(stored: Spec, today: Spec) -> bool:
    """Of two modules that are only described. Today's may have fields that came later."""
    old, new = (re.findall(r"[\w.-]+", each.get("description", "")) for each in (stored, today))
    rest = iter(new)
    return bool(old) and all(word in rest for word in old)


def from_spec(spec: Spec, find: Callable[[str], Any] = _MODULES.__getitem__) -> nn.Module:
    """A field that the spec lacks gets its default. `find` is the reverse of `name_of`."""

    def revive(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(revive, value))
        if not isinstance(value, dict):
            return value
        kind = "class" if "class" in value else "module"
        cls = _MODULES.get(value[kind]) or find(value[kind])
        fields = {name: revive(inner) for name, inner in value.items() if name != kind}
        if kind == "module":
            return cls(**fields)
        return functools.partial(cls, **fields) if fields else cls

    return revive(spec)


def token_stride(vit: ViT) -> int:
    """How many pixels apart the patch tokens are."""
    return vit.patch_size * (vit.stem.stride if vit.stem else 1)


def patch_grid(vit: ViT, image_size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of patch tokens."""
    stride = token_stride(vit)
    return image_size[0] // stride, image_size[1] // stride
