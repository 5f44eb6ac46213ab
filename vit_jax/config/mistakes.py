"""Explains a config file that fails, and a key that does not exist."""

import difflib
import re
import traceback
from pathlib import Path
from typing import Any

from vit_jax import registry
from vit_jax.config.keys import ARCHITECTURE, Key, keys_of
from vit_jax.messages import InputError

_SHORT_NAMES = {"lr": "learning_rate", "wd": "weight_decay", "beta1": "momentum"}


def broken_file(path: Path, error: Exception) -> InputError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
    cause = f"{type(error).__name__}: {error}"
    if unknown := re.search(r'Key "(.*?)" does not exist', cause):  # ConfigDict's text is long.
        hints = [f" Did you mean {key}?" for key in re.findall(r'you mean "(.*?)"', cause)]
        cause = f"there is no key {unknown[1]}.{''.join(hints)}"
    return InputError(f"Fix the config {path}{lines[-1] if lines else ''}: {cause}")


def unknown_key(name: str, keys: dict[str, Key], given: dict[str, Any]) -> InputError:
    has_own_model = "model.name" in keys and "model.size" not in keys
    if has_own_model and name.startswith(ARCHITECTURE):
        fields = [key for key in keys if key.startswith("model.") and key != "model.name"]
        return InputError(
            f"{name} is not a field of {given['model.name']}. Its keys are: "
            f"{', '.join(fields) or 'none'}."
        )
    for task in ("classification", *registry.OTHER_FEATURES):
        if name in keys_of(task):
            return InputError(f"{name} is a key for {task}, and the task is {given['task']}.")
    last = name.rpartition(".")[2]
    close = [key for key in keys if key.endswith(f".{_SHORT_NAMES.get(last, last)}")]
    close = close or difflib.get_close_matches(name, keys)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return InputError(f"Unknown config key {name}.{hint} --dry-run prints every key.")
