"""The config keys that come from the user's own classes. Each field of such a class is a key."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from typing import Any

from vit_jax import own_code
from vit_jax.config.keys import Key, keys_of
from vit_jax.messages import InputError

PARTS = {"model.block": "EncoderBlock", "model.attention": "Attention", "model.mlp": "Mlp"}
ARCHITECTURE = ("model.", "stem.", "init.")
REQUIRED = dataclasses.MISSING
_SIMPLE = (bool, int, float, str)


def keys_for(values: Mapping[str, Any]) -> dict[str, Key]:
    """The keys of a config with these values. It runs the files that they name."""
    keys = keys_of(values["task"])
    if own_code.is_reference(values["task"]):
        keys |= _task_keys(own_code.find(values["task"]))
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
        simple = isinstance(field.default, (*_SIMPLE, tuple, type(None), type(REQUIRED)))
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
