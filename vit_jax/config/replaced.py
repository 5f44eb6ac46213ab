"""Drops a config's keys for an optimiser, a schedule or a model that the user has replaced."""

from typing import Any

from vit_jax.config.keys import Key, keys_of
from vit_jax.config.own_keys import FUNCTIONS, REQUIRED, keys_for
from vit_jax.messages import say


def without_old_arguments(
    written: dict[str, Any], keys: dict[str, Key], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Drops the arguments of a function, such as an optimiser, that an override replaces."""
    task = written.get("task", "classification")
    before = keys_for({"task": task} | {key: written[key] for key in FUNCTIONS if key in written})
    arguments = before.keys() - keys_for({"task": task}).keys()
    were_set = {
        name for name in arguments & written.keys() if written[name] != before[name].default
    }
    if lost := sorted(were_set - keys.keys()):
        say(
            f"Note: the config's {', '.join(lost)} is not used, since it belongs to a function "
            "that you replaced."
        )
    kept = were_set & keys.keys()
    return {name: value for name, value in written.items() if name not in arguments or name in kept}


def without_vit_keys(
    written: dict[str, Any], keys: dict[str, Key], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Drops our ViT's keys where the config names a model of the user's own that lacks them."""
    ours = keys_of("classification")
    replaced = [n for n in written if n in ours and keys.get(n) is not ours[n] and n != "task"]
    unset = [name for name in replaced if written[name] == ours[name].default]
    lost = [name for name in replaced if name not in keys and name not in unset]
    if unused := [f"{name}={written[name]}" for name in lost if name not in overrides]:
        say(f"Note: your model has no use for the config's {', '.join(unused)}.")
    own_defaults = [
        f"{name}={keys[name].default}"
        for name in unset
        if name in keys
        and name not in overrides
        and keys[name].default not in (ours[name].default, REQUIRED)
    ]
    if own_defaults:
        say(f"Note: your model keeps its own {', '.join(own_defaults)}.")
    return {name: value for name, value in written.items() if name not in (*unset, *lost)}
