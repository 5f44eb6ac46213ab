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

from vit_jax import own_code, registry
from vit_jax.messages import InputError
from vit_jax.models.conventions import fields_of
from vit_jax.tasks.task import Task
from vit_jax.workdir.metadata import Metadata

Spec = dict[str, Any]

# The classes that a spec may name, and where each is imported from when a model needs it.
_HOMES = {
    "ViT": "models.options",
    "EncoderBlock": "models.options",
    "Attention": "models.options",
    "Mlp": "models.blocks",
    "SwiGlu": "models.swiglu",
    "ConvStem": "models.stems",
    "ResNet": "models.resnet",
    "ClipViT": "models.clip",
    "QuickMlp": "models.clip",
    "Dinov3ViT": "models.dinov3",
} | registry.MODULES
CUSTOM = "custom"  # The "module" of a spec that only describes its model.


class _NotData(Exception):
    """A field holds something that a spec cannot, such as a function."""


def _our_class(name: str) -> Any:
    return registry.find(f"{_HOMES[name]}:{name}")


def to_spec(module: nn.Module, name_of: Callable[[type], str | None] = lambda _: None) -> Spec:
    """Returns a module's class and fields. `name_of` names the classes that are not ours.

    A module that cannot be rebuilt from names and numbers is described, but not stored.
    """

    def name(cls: Any) -> str:
        is_ours = getattr(cls, "__name__", None) in _HOMES and cls is _our_class(cls.__name__)
        if found := cls.__name__ if is_ours else name_of(cls):
            return found
        raise _NotData

    def data(value: Any) -> Any:
        if isinstance(value, nn.Module):
            spec = {"module": name(type(value))}
            for key, field in fields_of(value).items():
                try:
                    spec[key] = data(getattr(value, key))
                except _NotData:  # A default, such as an initialiser, need not be stored.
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
    """Says whether two described modules are the same. The class may have gained fields since."""

    def words(spec: Spec) -> list[str]:
        # Our classes count by their names, whichever of our files they are in.
        text = re.sub(r"\bvit_jax\.(\w+\.)*", "", spec.get("description", ""))
        return re.findall(r"[\w.-]+", text)

    remaining = iter(words(today))  # Each stored word must come up in it, in the stored order.
    return bool(words(stored)) and all(word in remaining for word in words(stored))


def is_stored(module: nn.Module, metadata: Metadata) -> bool:
    """Says whether this is the module that the metadata describes."""
    spec = json.loads(json.dumps(spec_of(module)))
    if CUSTOM in (spec["module"], metadata.model["module"]):
        return same_description(metadata.model, spec)
    return _has_all(spec, metadata.model)


def _has_all(spec: Any, stored: Any) -> bool:
    if not (isinstance(spec, dict) and isinstance(stored, dict)):
        return spec == stored
    return all(_has_all(spec.get(name), value) for name, value in stored.items())


def from_spec(spec: Spec, find: Callable[[str], Any] = _our_class) -> nn.Module:
    """Builds a module. A field that the spec lacks gets its default. `find` undoes `name_of`."""

    def revive(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(revive, value))
        if not isinstance(value, dict):
            return value
        kind = "class" if "class" in value else "module"
        cls = _our_class(value[kind]) if value[kind] in _HOMES else find(value[kind])
        fields = {name: revive(inner) for name, inner in value.items() if name != kind}
        if kind == "module":
            return cls(**fields)
        return functools.partial(cls, **fields) if fields else cls

    return revive(spec)


def spec_of(module: nn.Module) -> Spec:
    return to_spec(module, own_code.name_of)


def has_own_code(module: nn.Module) -> bool:
    """Says whether a module has any class or function in it that is not this package's."""
    return to_spec(module)["module"] == CUSTOM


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

    if metadata.task in registry.TASKS:
        cls = registry.find(registry.TASKS[metadata.task])
    else:
        cls = _finder(metadata, files, where)(metadata.task)
    attributes = {name: revive(value) for name, value in metadata.task_attributes.items()}
    return cls(**attributes, names=metadata.class_names)


def _finder(metadata: Metadata, files: Iterable[str | Path], where: object) -> Callable[[str], Any]:
    entries = (metadata.witness, *metadata.code)
    hashes = {each for entry in entries for each in entry.get("files", {}).values()}
    return lambda name: own_code.find_among(files, name, where, hashes)


def attributes_of(task: Task) -> dict[str, Any]:
    """Returns a task's settings, and what the task has learned from the labels, as plain data."""

    def plain(value: Any) -> Any:
        """Encodes a value for JSON, so that tuples and dicts' keys come back as they were."""
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = {"array": value.tolist(), "dtype": str(value.dtype)}
            return array if value.ndim else value.item()
        if isinstance(value, dict):
            return {"items": [list(map(plain, pair)) for pair in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": list(map(plain, value))}
        if isinstance(value, list):
            return list(map(plain, value))
        if not isinstance(value, bool | int | float | str | None):
            raise InputError(
                f"{type(task).__name__} keeps a {type(value).__name__}, which cannot be stored "
                "with the model. Keep numbers, text, arrays, and lists and dicts of those."
            )
        return value

    return {name: plain(value) for name, value in vars(task).items() if name != "names"}
