"""The config keys that come from the user's own code: a class's fields, a function's arguments."""

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config.keys import Key, keys_of
from vit_jax.messages import InputError

PARTS = {"model.block": "EncoderBlock", "model.attention": "Attention", "model.mlp": "Mlp"}
ARCHITECTURE = ("model.", "stem.", "init.")
_MOMENTS = ("b1", "b2", "mu_dtype", "accumulator_dtype")
# The keys that may name a function, and the arguments that it is given in any case.
FUNCTIONS = {
    "optimizer.name": ("learning_rate", "mask", "weight_decay_mask", *_MOMENTS),
    "optimizer.schedule": ("step", "steps"),
    "augment.function": ("key", "image", "mask"),
}
REQUIRED = dataclasses.MISSING
_SIMPLE = (bool, int, float, str)


def keys_for(values: Mapping[str, Any]) -> dict[str, Key]:
    """The keys of a config with these values. It runs the files that they name."""
    keys = keys_of(values["task"])
    if own_code.is_reference(values["task"]):
        keys |= _task_keys(own_code.find(values["task"]))
    for name in (x for x in FUNCTIONS if x in keys and is_function(values.get(x))):
        added = _argument_keys(name, values[name])
        if clash := sorted(added.keys() & keys.keys()):
            raise InputError(f"Two of your functions have the key {clash[0]}. Rename one.")
        keys |= added
    named = {k: values[k] for k in ("model.name", *PARTS) if own_code.is_reference(values.get(k))}
    if not named or "model.name" not in keys:
        return keys
    from vit_jax import models

    if "model.name" in named:
        cls = _module_class("model.name", named.pop("model.name"))
        if issubclass(cls, models.ViT):
            keys |= _field_keys(cls, models.ViT)
        else:
            unused = {k for k in keys if k.startswith(ARCHITECTURE)} - {"model.name"}
            return {k: key for k, key in keys.items() if k not in unused} | _field_keys(cls)
    ours = set(keys)
    for name, reference in named.items():
        base = getattr(models, PARTS[name])
        added = _field_keys(_module_class(name, reference), base, part=True)
        if taken := sorted(added.keys() & ours):
            raise InputError(f"{reference} has a field that is the ViT's {taken[0]}. Rename it.")
        if clash := [k for k in added if k in keys and keys[k].default != added[k].default]:
            raise InputError(
                f"Two of your parts have a {clash[0]}, with different defaults. Rename one."
            )
        keys |= added
    return keys


def own_fields(cls: type, model: Mapping[str, Any], base: type | None = None) -> dict[str, Any]:
    """The values that the config's `model` section has for a class's own keys."""
    names = (key.removeprefix("model.") for key in _field_keys(cls, base, part=bool(base)))
    return {name: model[name] for name in names}


def is_function(value: Any) -> bool:
    return own_code.is_reference(value) or str(value).startswith("optax:")


def function_of(key: str, name: str) -> Callable[..., Any]:
    """Finds the function that one of the `FUNCTIONS` keys names."""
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


def with_arguments(key: str, config: ConfigDict) -> functools.partial[Any]:
    """Gives the function that this key names, with its own keys' values as arguments."""
    arguments = {x.partition(".")[2]: config[x] for x in _argument_keys(key, config[key])}
    return functools.partial(function_of(key, config[key]), **arguments)


def _argument_keys(key: str, name: str) -> dict[str, Key]:
    """An argument that is named like one of our keys in that section gets no second key."""
    keys, section, given = {}, key.partition(".")[0], FUNCTIONS[key]
    parameters = list(inspect.signature(function_of(key, name)).parameters.values())
    if key != "optimizer.name":  # Their first two arguments are given by position.
        if len(parameters) < 2:
            raise InputError(f"{key}={name} must take ({', '.join(given[:2])}).")
        parameters = parameters[2:]
    elif not any(x.name == "learning_rate" or x.kind == x.VAR_KEYWORD for x in parameters):
        raise InputError(f"{key}={name} must take learning_rate, which is a schedule.")
    for x in parameters:
        default = REQUIRED if x.default is x.empty else x.default
        is_ours = x.name in given or f"{section}.{x.name}" in keys_of("classification")
        is_named = x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
        if is_named and not is_ours and _is_simple(default):
            keys[f"{section}.{x.name}"] = _key(default, x.annotation)
    return keys


def _is_simple(default: Any) -> bool:
    return isinstance(default, (*_SIMPLE, tuple, type(None), type(REQUIRED)))


def _task_keys(cls: Any) -> dict[str, Key]:
    from vit_jax.tasks import Task

    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise InputError(f"task={own_code.name_of(cls)} must be a subclass of vit_jax.tasks.Task.")
    hints = _hints(cls)
    return {f"loss.{name}": _key(x, hints.get(name)) for name, x in cls.settings().items()}


def _module_class(key: str, reference: str) -> type:
    import flax.linen as nn

    if not (isinstance(cls := own_code.find(reference), type) and issubclass(cls, nn.Module)):
        raise InputError(f"{key}={reference} must be a subclass of flax.linen.Module.")
    return cls


def _field_keys(cls: type, base: type | None = None, part: bool = False) -> dict[str, Key]:
    """Makes a key of each field, except those that the model sets or that `base` has keys for."""
    from vit_jax.models.backbone import fields_of

    inherited, hints, keys = fields_of(base) if base else {}, _hints(cls), {}
    by_position = {"EncoderBlock": 4}.get(getattr(base, "__name__", ""), 3) if part else 0
    for name, field in list(fields_of(cls).items())[by_position:]:
        supplied = name in inherited and (part or field.default == inherited[name].default)
        simple = _is_simple(field.default)
        if simple and not supplied and name != "num_classes" and field.default_factory is REQUIRED:
            keys[f"model.{name}"] = _key(field.default, hints.get(name))
    return keys


def _key(default: Any, hint: Any) -> Key:
    kind = hint if hint in _SIMPLE else type(default) if isinstance(default, _SIMPLE) else object
    if isinstance(default, tuple) or re.match(r"(?i)[\w.]*(tuple|sequence|list)", str(hint)):
        return Key(default, kind=list)
    convert = kind is float and isinstance(default, int)
    return Key(float(default) if convert else default, kind=kind if default is not None else object)


def _hints(cls: type) -> dict[str, Any]:
    by_name = {kind.__name__: kind for kind in _SIMPLE}  # Annotations may have been left as text.
    hints = {
        n: x for base in reversed(cls.__mro__) for n, x in inspect.get_annotations(base).items()
    }
    return {
        name: by_name.get(hint, hint) if isinstance(hint, str) else hint
        for name, hint in hints.items()
    }
