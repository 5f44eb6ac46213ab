"""Finds and runs config files."""

import re
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.checks import resolve
from vit_jax.messages import InputError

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
