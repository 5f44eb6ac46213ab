"""Makes config keys of a user's class's fields, and of a user's function's arguments."""

import ast
import dataclasses
import difflib
import inspect
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from vit_jax import models, own_code
from vit_jax.config.keys import Key, keys_of
from vit_jax.messages import InputError
from vit_jax.models.conventions import fields_of

Keys = dict[str, Key]

_SIMPLE = (bool, int, float, str)
_MOMENTS = ("b1", "b2", "mu_dtype", "accumulator_dtype")
# For each key that may name a function, the arguments that the function is given in any case.
_GIVEN = {
    "optimizer.name": ("learning_rate", "mask", "weight_decay_mask", *_MOMENTS),
    "optimizer.schedule": ("step", "steps"),
    "augment.function": ("key", "image", "mask"),
}


@dataclasses.dataclass(frozen=True)
class Part:
    """How the model builds a layer that the user may replace."""

    standard: type | None  # Our class, whose fields the model fills in. A norm is given none.
    positional: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()


PARTS = {
    "model.block": Part(
        models.EncoderBlock,
        positional=("num_heads", "mlp_ratio", "activation", "norm_eps"),
        keywords=("dropout", "drop_path", "layer_scale"),
    ),
    "model.attention": Part(models.Attention, ("width", "num_heads", "dropout")),
    "model.mlp": Part(models.Mlp, ("hidden", "activation", "dropout")),
    "model.norm": Part(None),
}


def with_task_keys(keys: Keys, task: str) -> Keys:
    if not own_code.is_reference(task):
        return keys
    from vit_jax.tasks import Task

    cls = own_code.find(task)
    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise InputError(f"task={own_code.name_of(cls)} must be a subclass of vit_jax.tasks.Task.")
    hints = _hints(cls)
    return keys | {f"loss.{name}": _key(x, hints.get(name)) for name, x in cls.settings().items()}


def with_argument_keys(keys: Keys, key: str, name: str) -> Keys:
    added = argument_keys(key, name)
    if clash := sorted(added.keys() & keys.keys()):
        raise InputError(
            f"Two of your functions have an argument that would become the key {clash[0]}. Rename "
            "one."
        )
    return keys | added


def with_field_keys(keys: Keys, named: dict[str, str], architecture: tuple[str, ...]) -> Keys:
    """Adds the keys of the model and the parts in `named`, which maps keys to `FILE.py:Name`.

    A model that is no ViT loses our own keys, which are those that begin with `architecture`.
    """
    if "model.name" in named:
        cls = _module_class("model.name", named["model.name"])
        if not issubclass(cls, models.ViT):
            unused = {k for k in keys if k.startswith(architecture)} - {"model.name"}
            return {k: key for k, key in keys.items() if k not in unused} | _field_keys(cls)
        own = fields_of(cls)
        usual = fields_of(models.ViT)
        unchanged = [name for name in usual if own[name].default == usual[name].default]
        keys = keys | _field_keys(cls, *unchanged)
    of_the_vit = set(keys)
    for key in (key for key in PARTS if key in named):
        added = part_keys(key, _module_class(key, named[key]))
        if taken := sorted(added.keys() & of_the_vit):
            raise InputError(f"{named[key]} has a field that is the ViT's {taken[0]}. Rename it.")
        if clash := [k for k in added if k in keys and keys[k].default != added[k].default]:
            raise InputError(
                f"Two of your parts have a {clash[0]}, with different defaults. Rename one."
            )
        keys = keys | added
    return keys


def part_keys(key: str, cls: type) -> Keys:
    """Returns the keys for those fields of a user's layer that the model does not fill in."""
    part = PARTS[key]
    by_position = list(fields_of(cls))[: len(part.positional)]
    return _field_keys(cls, *by_position, *(fields_of(part.standard) if part.standard else ()))


def function_of(key: str, name: str) -> Callable[..., Any]:
    """Returns the user's function or optax's optimiser that a key names."""
    if own_code.is_reference(name):
        return own_code.find(name)
    import optax

    offered = {
        f"optax:{found}": function
        for home in (optax.contrib, optax)
        for found, function in vars(home).items()
        if inspect.isfunction(function)
        and "learning_rate" in inspect.signature(function).parameters
    }
    if key != "optimizer.name" or name not in offered:
        close = difflib.get_close_matches(f"optax:{name.removeprefix('optax:')}", offered, 2, 0.85)
        own = "adamw, muon, sgd, optax:NAME or " if key == "optimizer.name" else ""
        raise InputError(
            f"{key}={name} is unknown."
            + (f" Did you mean {' or '.join(close)}?" if close and own else "")
            + f" Use {own}FILE.py:name."
        )
    return offered[name]


def argument_keys(key: str, name: str) -> Keys:
    """Returns a key for each further argument, unless the section has one of that name already."""
    section = key.partition(".")[0]
    given = _GIVEN[key]
    parameters = list(inspect.signature(function_of(key, name)).parameters.values())
    if key != "optimizer.name":  # A schedule and an augmentation get two arguments by position.
        if len(parameters) < 2:
            raise InputError(f"{key}={name} must take ({', '.join(given[:2])}).")
        parameters = parameters[2:]
    elif not any(x.name == "learning_rate" or x.kind == x.VAR_KEYWORD for x in parameters):
        raise InputError(f"{key}={name} must take learning_rate, which is a schedule.")
    keys = {}
    for x in parameters:
        default = dataclasses.MISSING if x.default is x.empty else x.default
        is_ours = x.name in given or f"{section}.{x.name}" in keys_of("classification")
        is_named = x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
        if is_named and not is_ours and _is_simple(default):
            keys[f"{section}.{x.name}"] = _key(default, x.annotation)
    return keys


def as_literal(value: Any, *, is_tuple: bool) -> Any:
    """Reads the value of a key that takes any Python literal, or a tuple of literals."""
    is_word = isinstance(value, str) and re.fullmatch(r"(?!None$|True$|False$)[^\W\d].*", value)
    if isinstance(value, str) and not is_word:
        value = ast.literal_eval(value)
    if isinstance(value, list):
        return tuple(value)
    if is_tuple and not isinstance(value, tuple | None):
        return (value,)
    return value


def _is_simple(default: Any) -> bool:
    return default is dataclasses.MISSING or isinstance(default, (*_SIMPLE, tuple, type(None)))


def _module_class(key: str, name: str) -> type:
    cls = own_code.find(name)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise InputError(f"{key}={name} must be a subclass of flax.linen.Module.")
    return cls


def _field_keys(cls: type, *supplied: str) -> Keys:
    """Returns a key for each field of a simple type, except `num_classes` and the `supplied`."""
    hints = _hints(cls)
    keys = {}
    for name, field in fields_of(cls).items():
        is_simple = _is_simple(field.default) and field.default_factory is dataclasses.MISSING
        if is_simple and name not in ("num_classes", *supplied):
            keys[f"model.{name}"] = _key(field.default, hints.get(name))
    return keys


def _key(default: Any, hint: Any) -> Key:
    """Returns a key whose type is that of the annotation, or else that of the default."""
    if isinstance(default, tuple) or re.match(r"(?i)[\w.]*(tuple|sequence|list)", str(hint)):
        return Key(default, kind=list)
    if default is None:
        return Key(None, kind=object)
    if hint is float and isinstance(default, int):
        return Key(float(default), kind=float)
    if hint in _SIMPLE:
        return Key(default, kind=hint)
    return Key(default, kind=type(default) if isinstance(default, _SIMPLE) else object)


def _hints(cls: type) -> dict[str, Any]:
    by_name = {kind.__name__: kind for kind in _SIMPLE}  # Annotations may have been left as text.
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        hints |= inspect.get_annotations(base)
    return {
        name: by_name.get(hint, hint) if isinstance(hint, str) else hint
        for name, hint in hints.items()
    }
