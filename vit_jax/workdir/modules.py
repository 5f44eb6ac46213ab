"""Describes a module as plain data, its spec, and checks its shapes without compiling it.

A stored model is rebuilt from its spec (`rebuilding.py`), so loading runs no stored code.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from vit_jax import own_code, registry
from vit_jax.messages import InputError
from vit_jax.models.conventions import STORED, fields_of

Spec = dict[str, Any]

# The classes that a spec may name, and where each is imported from when a model needs it.
HOMES = {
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
    "NormPlacesViT": "models.norm_places",
} | registry.MODULES
CUSTOM = "custom"  # The "module" of a spec that only describes its model.


class _NotData(Exception):
    """A field holds something that a spec cannot, such as a function."""


def our_class(name: str) -> Any:
    return registry.find(f"{HOMES[name]}:{name}")


def to_spec(module: nn.Module, name_of: Callable[[type], str | None] = lambda _: None) -> Spec:
    """Returns a module's class and fields. `name_of` names the classes that are not ours.

    A module that cannot be rebuilt from names and numbers is described, but not stored.
    """

    def name(cls: Any) -> str:
        is_ours = getattr(cls, "__name__", None) in HOMES and cls is our_class(cls.__name__)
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


# Checks on a module's outputs and variables.


ImageShape = tuple[int, int, int]  # Rows, columns and channels.


def check_outputs(module: nn.Module, shape: ImageShape, count: int) -> None:
    """Checks that a module can be trained to give `count` outputs for each image, or each pixel."""
    images = jax.ShapeDtypeStruct((2, *shape), "float32")
    outputs, variables = traced(module, images)
    if others := sorted(variables.keys() - {"params", "batch_stats", "constants"}):
        from vit_jax.workdir.own_checks import require_unchanged

        require_unchanged(module, variables, others, images)
    found = getattr(outputs, "shape", None)
    is_per_pixel = getattr(type(module), "labels_each_pixel", False)
    if count and not is_per_pixel and found != (2, count):
        raise InputError(
            f"The task needs {count} outputs, one for each class or target, so for 2 images the "
            f"module must give shape (2, {count}). It gave {outputs if found is None else found}."
        )


def require_patches_last(module: nn.Module, shape: ImageShape, otherwise: str) -> None:
    """Checks that the last rows of a model's `positions` are those of its patches.

    Resizing the table and filling it with sinusoids both rely on that. `otherwise` is the advice
    on how to do without them.
    """
    if has_own_code(module) and hasattr(module, "patch_grid"):
        from vit_jax.workdir import own_checks

        own_checks.require_patches_last(module, shape, otherwise)


def traced(module: nn.Module, *inputs: Any) -> Any:
    """Returns the shapes of the outputs and of the variables, and checks the user's own layers."""
    if not isinstance(module, nn.Module):
        raise InputError(f"module must be an instance of a flax.linen.Module, not {module}.")
    try:
        inspect.signature(module.__call__).bind(*inputs, train=False)
    except TypeError as error:
        raise InputError(f"The module needs __call__(self, images, *, train): {error}.") from None

    def init(*inputs: Any) -> Any:
        return module.init_with_output(jax.random.key(0), *inputs, train=False, mutable=STORED)

    checks: Any = contextlib.nullcontext()
    if has_own_code(module):
        from vit_jax.workdir.own_checks import checking_layers

        checks = checking_layers()
    with own_code.blamed(), checks:
        return jax.eval_shape(init, *inputs)
