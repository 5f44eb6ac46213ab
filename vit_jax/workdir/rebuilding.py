"""Rebuilds a stored model's module and task, and says whether they fit what is stored."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from vit_jax import own_code, registry
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError
from vit_jax.own_code import find, meaning_of, run_file
from vit_jax.tasks.task import Task
from vit_jax.workdir.metadata import Metadata, Weights
from vit_jax.workdir.modules import (
    CUSTOM,
    HOMES,
    ImageShape,
    Spec,
    our_class,
    spec_of,
    traced,
)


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
            f"The model of {where} was stored with other fields than its class has now ({error}). "
            "Undo the change to the class, or upgrade annotated-vit."
        ) from error


def from_spec(spec: Spec, find: Callable[[str], Any] = our_class) -> nn.Module:
    """Builds a module. A field that the spec lacks gets its default. `find` undoes `name_of`."""

    def revive(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(revive, value))
        if not isinstance(value, dict):
            return value
        kind = "class" if "class" in value else "module"
        cls = our_class(value[kind]) if value[kind] in HOMES else find(value[kind])
        fields = {name: revive(inner) for name, inner in value.items() if name != kind}
        if kind == "module":
            return cls(**fields)
        return functools.partial(cls, **fields) if fields else cls

    return revive(spec)


def _finder(metadata: Metadata, files: Iterable[str | Path], where: object) -> Callable[[str], Any]:
    entries = (metadata.witness, *metadata.code)
    hashes = {each for entry in entries for each in entry.get("files", {}).values()}
    return lambda name: _find_among(files, name, where, hashes)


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


def same_description(stored: Spec, today: Spec) -> bool:
    """Says whether two described modules are the same. The class may have gained fields since."""

    def words(spec: Spec) -> list[str]:
        # Our classes count by their names, whichever of our files they are in.
        text = re.sub(r"\bvit_jax\.(\w+\.)*", "", spec.get("description", ""))
        return re.findall(r"[\w.-]+", text)

    remaining = iter(words(today))  # Each stored word must come up in it, in the stored order.
    return bool(words(stored)) and all(word in remaining for word in words(stored))


def weight_differences(module: nn.Module, metadata: Metadata, weights: Weights) -> list[str]:
    """Returns a line for each weight whose stored shape is not the one that the module needs."""
    if metadata.reads_text:
        tokens = jax.ShapeDtypeStruct((2, 2), "int32")
        variables = flatten_dict(traced(module, tokens, tokens)[1], sep="/")
    else:
        variables = variable_shapes(module, Preprocessing.from_json(metadata.preprocessing).shape)
    wanted = {name: x.shape for name, x in variables.items()}
    stored = {name: x.shape for name, x in weights.items()}
    return [
        f"{name}: {stored.get(name, 'none')} stored, {wanted.get(name, 'none')} in the module"
        for name in sorted(stored | wanted)
        if stored.get(name) != wanted.get(name)
    ]


def variable_shapes(module: nn.Module, image_shape: ImageShape) -> dict[str, Any]:
    images = jax.ShapeDtypeStruct((2, *image_shape), "float32")
    return flatten_dict(traced(module, images)[1], sep="/")


# A task is stored as its attributes.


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


def _find_among(files: Iterable[str | Path], stored: str, model: object, hashes: set[str]) -> Any:
    """Finds a stored `FILE.py:Name` in the user's files, which may have been renamed."""
    file, _, name = stored.rpartition(":")

    def doubt(path: Path) -> tuple[bool, bool]:
        """Sorts first the files with the stored content, and then those with the stored name."""
        has_stored_content = path.is_file() and meaning_of(path.read_bytes()) in hashes
        return not has_stored_content, path.name != file

    paths = sorted((Path(each).expanduser().resolve() for each in files), key=doubt)
    for path in paths:
        if path.name == file or hasattr(run_file(path).module, name):
            return find(f"{path}:{name}")
    copies = sorted(Path(str(model)).glob(f"code/*/{file}"), key=lambda copy: copy.stat().st_mtime)
    raise InputError(
        f"{model} needs {name} from {file}, and loading never runs stored code unasked. Give that "
        f"file with --code={file} (from Python, code=)."
        + (f" If you trust it, there is a copy in {copies[-1]}." if copies else "")
    )
