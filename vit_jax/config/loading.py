"""Reads a config file, applies the overrides, and checks each key's type and range."""

import ast
import difflib
import itertools
import numbers
import os
import re
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.keys import TASKS, Key, flatten, keys_of, nest
from vit_jax.config.own_keys import ARCHITECTURE, FUNCTIONS, REQUIRED, keys_for
from vit_jax.messages import InputError, say

_PACKAGE = Path(__file__).resolve().parent.parent


def packaged_configs() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout has them beside it.
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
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
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        place = f"{path}{lines[-1] if lines else ''}"
        cause = f"{type(error).__name__}: {error}"
        if unknown := re.search(r'Key "(.*?)" does not exist', cause):  # It goes on for lines.
            hint = "".join(f" Did you mean {k}?" for k in re.findall(r'you mean "(.*?)"', cause))
            cause = f"there is no key {unknown[1]}.{hint}"
        raise InputError(f"Fix the config {place}: {cause}") from error
    if not isinstance(config, ConfigDict | dict):
        raise InputError(f"{path} must define get_config(), which returns a ConfigDict.")
    return resolve(config, overrides)


# Turns what the user wrote into a complete config of the right types, or says what is wrong.


_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SHORT_NAMES = {"lr": "learning_rate", "wd": "weight_decay", "beta1": "momentum"}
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
    """Gives a checked copy with every key. Overrides have dotted names, and may be text."""
    written, overrides = flatten(config), dict(overrides or {})
    keys = keys_for({"task": "classification"} | written | overrides)
    written = _without_replaced(written, keys, overrides)
    given = _still_meant(written, keys, overrides) | _without_rivals(written, keys, overrides)
    given.setdefault("task", "classification")
    for name in sorted(given.keys() - keys.keys()):
        if name.startswith(ARCHITECTURE) and "model.name" in keys and "model.size" not in keys:
            fields = [key for key in keys if key.startswith("model.") and key != "model.name"]
            raise InputError(
                f"{name} is not a field of {given['model.name']}. Its keys are: "
                f"{', '.join(fields) or 'none'}."
            )
        if other := [task for task in TASKS if name in keys_of(task)]:
            raise InputError(f"{name} is a key for {other[0]}, and the task is {given['task']}.")
        last = name.rpartition(".")[2]
        close = [key for key in keys if key.endswith(f".{_SHORT_NAMES.get(last, last)}")]
        close = close or difflib.get_close_matches(name, keys)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise InputError(f"Unknown config key {name}.{hint} --dry-run prints every key.")
    values = {name: key.default for name, key in keys.items()}
    if missing := [name for name in values if values[name] is REQUIRED and name not in given]:
        raise InputError(f"{missing[0]} has no default. Give it, with --config.{missing[0]}=VALUE.")
    return nest(values | {name: checked(name, keys[name], given[name]) for name in given})


def _without_replaced(
    written: dict[str, Any], keys: dict[str, Key], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Drops the arguments of a function, such as an optimiser, that an override replaces."""
    if all(overrides.get(key, written.get(key)) == written.get(key) for key in FUNCTIONS):
        return written
    task = written.get("task", "classification")
    before = keys_for({"task": task} | {key: written[key] for key in FUNCTIONS if key in written})
    own = before.keys() - keys_for({"task": task}).keys()
    if lost := [n for n in own - keys.keys() if n in written and written[n] != before[n].default]:
        say(f"Note: the config's {', '.join(sorted(lost))} went with the function that took it.")
    return {
        name: value
        for name, value in written.items()
        if name not in own or (name in keys and value != before[name].default)
    }


def _still_meant(
    written: dict[str, Any], keys: dict[str, Key], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Drops our ViT's keys where the config names a model of the user's own that lacks them."""
    ours = keys_of("classification")
    replaced = [n for n in written if n in ours and keys.get(n) is not ours[n] and n != "task"]
    if "model.size" not in written or "model.name" not in keys or not replaced:
        return written
    unset = [name for name in replaced if written[name] == ours[name].default]
    lost = [name for name in replaced if name not in keys and name not in unset]
    if unused := [f"{name}={written[name]}" for name in lost if name not in overrides]:
        say(f"Note: your model has no use for the config's {', '.join(unused)}.")
    differing = [n for n in unset if n in keys and keys[n].default != ours[n].default]
    if own := [
        f"{n}={keys[n].default}"
        for n in differing
        if keys[n].default is not REQUIRED and n not in overrides
    ]:
        say(f"Note: your model keeps its own {', '.join(own)}.")
    return {name: value for name, value in written.items() if name not in (*unset, *lost)}


def _without_rivals(
    written: dict[str, Any], keys: dict[str, Key], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Of keys that set the same thing, a later one wins. So an earlier one's override unsets it."""
    unset = {}
    for rivals in _RIVALS:
        for weak, strong in itertools.combinations(rivals, 2):
            value = checked(weak, keys[weak], overrides[weak]) if weak in overrides else None
            if value is None or (weak == "train.steps" and not value):  # That 0 means "unset".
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
    if name in ("image_size", "data.image_size") and len(value) == 1:
        value *= 2
    if not key.accepts(value):
        raise InputError(f"{name}={given!r} is not valid. It must be {key.expected}.")
    return value


def _convert(value: Any, kind: type) -> Any:
    if kind is list:  # A user's tuple, of anything.
        items = _convert(value, object)
        return items if isinstance(items, tuple | None) else (items,)
    if kind is object:
        if isinstance(value, str) and not re.fullmatch(r"(?!None$|True$|False$)[^\W\d].*", value):
            value = ast.literal_eval(value)
        return tuple(value) if isinstance(value, list) else value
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
