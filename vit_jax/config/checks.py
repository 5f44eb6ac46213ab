"""Turns what the user wrote into a complete config of the right types, or says what is wrong."""

import difflib
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.defaults import TASKS, Key, flatten, keys_of, nest
from vit_jax.messages import InputError

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SHORT_NAMES = {"lr": "learning_rate", "wd": "weight_decay", "beta1": "momentum"}
_TYPES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "whole numbers",
}


def resolve(
    config: ConfigDict | dict[str, Any], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """A checked copy with every key. Overrides have dotted names, and may be given as text."""
    given = flatten(config) | dict(overrides or {})
    keys = keys_of(given.setdefault("task", "classification"))
    for name in sorted(given.keys() - keys.keys()):
        if other := [task for task in TASKS if name in keys_of(task)]:
            raise InputError(f"{name} is a key for {other[0]}, and the task is {given['task']}.")
        last = name.rpartition(".")[2]
        close = [key for key in keys if key.endswith(f".{_SHORT_NAMES.get(last, last)}")]
        close = close or difflib.get_close_matches(name, keys)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise InputError(f"Unknown config key {name}.{hint} --dry-run prints every key.")
    values = {name: key.default for name, key in keys.items()}
    return nest(values | {name: _checked(name, keys[name], given[name]) for name in given})


def _checked(name: str, key: Key, given: Any) -> Any:
    kind = type(key.default)
    try:
        value = _convert(given, kind)
    except (ValueError, TypeError, KeyError, OverflowError):
        expected = _TYPES[kind] + (f" ({key.expected})" if key.expected else "")
        raise InputError(f"{name}={given!r} is not valid. It must be {expected}.") from None
    if name == "data.image_size" and len(value) == 1:
        value *= 2
    if not key.accepts(value):
        raise InputError(f"{name}={given!r} is not valid. It must be {key.expected}.")
    return value


def _convert(value: Any, kind: type) -> Any:
    if kind is str:
        return os.fspath(value)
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
