"""Modules and tasks to and from what is stored, and checks on them that compile nothing."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import flax.core
import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from vit_jax import own_code
from vit_jax.messages import InputError, say, say_once
from vit_jax.models import ViT, specs
from vit_jax.tasks import IMAGE_TASKS, Task
from vit_jax.workdir.metadata import Metadata, Weights

# Which collections are variables of a model. The others hold what one forward pass sowed.
STORED = flax.core.DenyList(("intermediates", "outputs", "losses"))


def spec_of(module: nn.Module) -> specs.Spec:
    return specs.to_spec(module, own_code.name_of)


def classes_in(module: nn.Module) -> list[type]:
    """Those that are not this package's, as far as the fields show."""
    found = [type(module)]

    def note(cls: type) -> str:
        found.append(cls)
        return cls.__name__

    specs.to_spec(module, note)
    return found


def stored_module(metadata: Metadata, files: Iterable[str | Path], where: object) -> nn.Module:
    if metadata.model["module"] == specs.CUSTOM:
        raise InputError(
            f"{where} was trained with its author's own module, {metadata.model['description']}. "
            "Open it from Python with vit_jax.load(MODEL, module=that_module)."
        )
    try:
        with own_code.blamed():
            return specs.from_spec(metadata.model, _finder(metadata, files, where))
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
        """JSON alone would turn a dict's keys into text, and tuples into lists."""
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


def check_outputs(module: nn.Module, size: tuple[int, int], count: int) -> None:
    outputs, variables = traced(module, jax.ShapeDtypeStruct((2, *size, 3), "float32"))
    for name in variables.keys() - {"params", "batch_stats", "constants"}:
        say(f'Warning: training never changes the collection "{name}". It updates "batch_stats".')
    if count and getattr(outputs, "shape", None) != (2, count):
        raise InputError(
            f"The task needs {count} outputs, one for each class or target, so for 2 images the "
            f"module must give shape (2, {count}). It gave {getattr(outputs, 'shape', outputs)}."
        )


def weight_differences(module: nn.Module, metadata: Metadata, weights: Weights) -> list[str]:
    if metadata.reads_text:
        _, variables = traced(module, *[jax.ShapeDtypeStruct((2, 2), "int32")] * 2)
    else:
        size = metadata.preprocessing["size"]
        _, variables = traced(module, jax.ShapeDtypeStruct((2, *size, 3), "float32"))
    wanted = {name: x.shape for name, x in flatten_dict(variables, sep="/").items()}
    stored = {name: x.shape for name, x in weights.items()}
    return [
        f"{name}: {stored.get(name, 'none')} stored, {wanted.get(name, 'none')} in the module"
        for name in sorted(stored | wanted)
        if stored.get(name) != wanted.get(name)
    ]


def traced(module: nn.Module, *inputs: Any) -> Any:
    """The shapes of the outputs and of the variables."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of a flax.linen.Module, not {module}.")
    try:
        inspect.signature(module.__call__).bind(*inputs, train=False)
    except TypeError as error:
        raise InputError(f"The module needs __call__(self, images, *, train): {error}.") from None

    def init(*inputs: Any) -> Any:
        return module.init_with_output(jax.random.key(0), *inputs, train=False, mutable=STORED)

    with own_code.blamed(), nn.intercept_methods(_check_part):
        return jax.eval_shape(init, *inputs)


def _check_part(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A residual sum would broadcast a wrong shape, and so hide it."""
    layer, name = context.module, own_code.name_of(type(context.module))
    in_our_model = type(layer.parent).__module__.startswith("vit_jax.")
    if not (name and in_our_model and context.method_name == "__call__"):
        return method(*args, **kwargs)
    try:
        inspect.signature(layer.__call__).bind(*args, **kwargs)
    except TypeError as error:
        calls = {"attn": "x, context, mask=None", "mlp": "x"}.get(layer.name, "x, mask=None")
        raise InputError(f"{name} needs __call__(self, {calls}, *, train): {error}.") from None
    _warn_of_lost_defaults(layer, name)
    output = method(*args, **kwargs)
    if args and getattr(output, "shape", None) != args[0].shape:
        raise InputError(
            f"{name} must give the shape of its input, {args[0].shape}. It gave "
            f"{getattr(output, 'shape', type(output).__name__)}."
        )
    return output


def _warn_of_lost_defaults(layer: nn.Module, name: str) -> None:
    base = next((cls for cls in type(layer).__mro__ if cls.__module__.startswith("vit_jax.")), None)
    for key, usual in (specs.fields_of(base) if base else {}).items():
        own, given = specs.fields_of(layer)[key].default, getattr(layer, key)
        if own not in (usual.default, given):
            say_once(
                f"Warning: the model builds {name} with {key}={given!r}, so its default of {own!r} "
                "is not used. Set the config key, or use a field of another name."
            )


def warn_of_extra_positions(vit: ViT, rows: int, grid: tuple[int, int]) -> None:
    if extra := rows - len(vit.learned) - grid[0] * grid[1]:
        say_once(
            f"Warning: the table of positions has {extra} more rows than ViT's. Its last rows are "
            "taken for the patches', so put your own tokens before those."
        )
