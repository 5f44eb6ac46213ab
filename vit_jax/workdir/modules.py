"""Turns modules and tasks into plain data and back, so that loading runs no stored code."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vit_jax import own_code
from vit_jax.messages import InputError
from vit_jax.models.attention import Attention
from vit_jax.models.backbone import fields_of
from vit_jax.models.blocks import EncoderBlock, Mlp
from vit_jax.models.clip import ClipViT, QuickMlp
from vit_jax.models.dinov3 import Dinov3ViT
from vit_jax.models.resnet import ResNet
from vit_jax.models.segmenter import Segmenter
from vit_jax.models.stems import ConvStem
from vit_jax.models.swiglu import SwiGlu
from vit_jax.models.transformer import Transformer
from vit_jax.models.vit import ViT
from vit_jax.tasks import IMAGE_TASKS, Task
from vit_jax.workdir.metadata import Metadata

Spec = dict[str, Any]

_MODULES: dict[str, type[nn.Module]] = {
    cls.__name__: cls
    for cls in (
        *(ViT, ClipViT, Dinov3ViT, ResNet, ConvStem, Segmenter, Transformer),
        *(EncoderBlock, Attention, Mlp, SwiGlu, QuickMlp),
    )
}
CUSTOM = "custom"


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
    """Whether two described modules are the same. The class may have gained fields since."""
    old, new = (re.findall(r"[\w.-]+", each.get("description", "")) for each in (stored, today))
    rest = iter(new)
    return bool(old) and all(word in rest for word in old)


def is_stored(module: nn.Module, metadata: Metadata) -> bool:
    """Whether this is the module that the metadata describes."""
    spec = json.loads(json.dumps(spec_of(module)))
    if CUSTOM in (spec["module"], metadata.model["module"]):
        return same_description(metadata.model, spec)
    return _has_all(spec, metadata.model)


def _has_all(spec: Any, stored: Any) -> bool:
    if not (isinstance(spec, dict) and isinstance(stored, dict)):
        return spec == stored
    return all(_has_all(spec.get(name), value) for name, value in stored.items())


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


def spec_of(module: nn.Module) -> Spec:
    return to_spec(module, own_code.name_of)


def classes_in(module: nn.Module) -> list[type]:
    """Lists the user's own classes in a module, as far as its fields show them."""
    found = [type(module)]

    def note(cls: type) -> str:
        found.append(cls)
        return cls.__name__

    to_spec(module, note)
    return found


def stored_module(metadata: Metadata, files: Iterable[str | Path], where: object) -> nn.Module:
    if metadata.model["module"] == CUSTOM:
        raise InputError(
            f"{where} was trained with its author's own module, {metadata.model['description']}. "
            "Open it from Python with vit_jax.load(MODEL, module=that_module)."
        )
    try:
        with own_code.blamed():
            return from_spec(metadata.model, _finder(metadata, files, where))
    except TypeError as error:
        raise InputError(
            f"The model of {where} has other fields than the code has now ({error}). Undo the "
            "change to the class, or upgrade annotated-vit."
        ) from error


def stored_task(metadata: Metadata, files: Iterable[str | Path], where: object) -> Task:
    def revive(value: Any) -> Any:
        match value:
            case {"array": values, "dtype": dtype}:
                return np.array(values, dtype)
            case {"items": items}:
                return dict(map(revive, items))
            case {"tuple": items}:
                return tuple(map(revive, items))
        return list(map(revive, value)) if isinstance(value, list) else value

    cls = IMAGE_TASKS.get(metadata.task) or _finder(metadata, files, where)(metadata.task)
    attributes = {name: revive(value) for name, value in metadata.task_attributes.items()}
    return cls(**attributes, names=metadata.class_names)


def _finder(metadata: Metadata, files: Iterable[str | Path], where: object) -> Callable[[str], Any]:
    hashes = {
        x for entry in (metadata.witness, *metadata.code) for x in entry.get("files", {}).values()
    }
    return lambda name: own_code.find_among(files, name, where, hashes)


def attributes_of(task: Task) -> dict[str, Any]:
    """What a task of the user's own has learned from the labels, and its settings."""

    def plain(value: Any) -> Any:
        """Encodes a value for JSON so that tuples, and dicts' keys that are not text, come back
        intact.
        """
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return (
                {"array": value.tolist(), "dtype": str(value.dtype)} if value.ndim else value.item()
            )
        if isinstance(value, dict):
            return {"items": [list(map(plain, pair)) for pair in value.items()]}
        if isinstance(value, tuple | list):
            return {"tuple": plain([*value])} if isinstance(value, tuple) else [*map(plain, value)]
        if not isinstance(value, bool | int | float | str | None):
            raise InputError(
                f"{type(task).__name__} keeps a {type(value).__name__}, which cannot be stored "
                "with the model. Keep numbers, text, arrays, and lists and dicts of those."
            )
        return value

    return {name: plain(value) for name, value in vars(task).items() if name != "names"}
