"""Reads a config file, applies the overrides, and checks each key's type and range."""

import itertools
import numbers
import os
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax import registry
from vit_jax.config.keys import Key, flatten, image_size, nest
from vit_jax.config.own_keys import FUNCTIONS, REQUIRED, keys_for
from vit_jax.messages import InputError
from vit_jax.own_code import is_reference

_PACKAGE = Path(__file__).resolve().parent.parent


def packaged_configs() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout has them beside it.
    folder = _PACKAGE / "configs"
    if not folder.is_dir():
        folder = _PACKAGE.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.py"))}


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Reads a packaged config by name, or a Python file that defines `get_config()`.

    `overrides` replaces values by dotted key, as in `{"train.epochs": 5}`.
    """
    packaged = packaged_configs()
    path = packaged.get(str(name)) or Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no config {str(name)!r}. "
            f"Give the path of a config file, or one of: {', '.join(packaged)}."
        )
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except InputError:
        raise
    except Exception as error:
        from vit_jax.config.mistakes import broken_file

        raise broken_file(path, error) from error
    if not isinstance(config, ConfigDict | dict):
        raise InputError(f"{path} must define get_config(), which returns a ConfigDict.")
    return resolve(config, overrides)


# Turns what the user wrote into a complete config of the right types, or says what is wrong.


_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_RIVALS = (
    ("train.epochs", "train.steps", "train.tflop"),
    ("optimizer.warmup_epochs", "optimizer.warmup_steps"),
)
_TYPES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "whole numbers",
    list: "values with commas between them",
    object: "a number, text, None or a tuple of those",
}


def resolve(
    config: ConfigDict | dict[str, Any], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Returns a checked copy with every key. Overrides have dotted names, and may be text."""
    written = flatten(config)
    overrides = dict(overrides or {})
    keys = keys_for({"task": "classification"} | written | overrides)
    if any(overrides.get(key, written.get(key)) != written.get(key) for key in FUNCTIONS):
        from vit_jax.config.replaced import without_old_arguments

        written = without_old_arguments(written, keys, overrides)
    if "model.size" in written and is_reference((written | overrides).get("model.name")):
        from vit_jax.config.replaced import without_vit_keys

        written = without_vit_keys(written, keys, overrides)
    given = written | _without_rivals(written, keys, overrides)
    for suggestion, name in registry.SUGGESTIONS.items():
        if name in overrides and suggestion not in overrides:
            given.pop(suggestion, None)
    given.setdefault("task", "classification")
    if unknown := sorted(given.keys() - keys.keys()):
        from vit_jax.config.mistakes import unknown_key

        raise unknown_key(unknown[0], keys, given)
    values = {name: key.default for name, key in keys.items()}
    if missing := [name for name in values if values[name] is REQUIRED and name not in given]:
        raise InputError(f"{missing[0]} has no default. Give it, with --config.{missing[0]}=VALUE.")
    return nest(values | {name: checked(name, keys[name], given[name]) for name in given})


def _without_rivals(
    written: dict[str, Any], keys: dict[str, Key], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Returns the overrides, with 0 for each key that would otherwise win over one of them.

    Of the `_RIVALS`, which set the same thing, a later one wins if it is not 0.
    """
    unset = {}
    for rivals in _RIVALS:
        for weak, strong in itertools.combinations(rivals, 2):
            value = checked(weak, keys[weak], overrides[weak]) if weak in overrides else None
            if value is None or (weak == "train.steps" and not value):  # 0 steps means "unset".
                continue
            if not checked(strong, keys[strong], overrides.get(strong, 0)):
                unset[strong] = 0
            elif value != written.get(weak, keys[weak].default):
                raise InputError(f"{weak} and {strong} set the same thing. Give only one.")
    return overrides | unset


def checked(name: str, key: Key, given: Any) -> Any:
    kind = key.kind or type(key.default)
    try:
        value = _convert(given, kind)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError):
        expected = _TYPES[kind] + (f" ({key.expected})" if key.expected else "")
        raise InputError(f"{name}={given!r} is not valid. It must be {expected}.") from None
    if key.expected == image_size().expected and len(value) == 1:
        value *= 2
    if not key.accepts(value):
        raise InputError(f"{name}={given!r} is not valid. It must be {key.expected}.")
    return value


def _convert(value: Any, kind: type) -> Any:
    if kind in (list, object):  # Only the keys of a user's own code have these types.
        return registry.module("config.signatures").as_literal(value, is_tuple=kind is list)
    if kind is str:
        return ",".join(value) if isinstance(value, tuple | list) else os.fspath(value)
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if kind is tuple:
        if isinstance(value, str):
            value = re.split(r"[,x]", value.strip("()[], ")) if value.strip("()[], ") else ()
        items = [value] if isinstance(value, numbers.Number) else value
        return tuple(_convert(item, int) for item in items)
    if isinstance(value, bool) or (kind is int and not float(value).is_integer()):
        raise ValueError(value)
    return kind(float(value))
