"""The config keys that come from the user's own code: a class's fields, a function's arguments."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config.keys import ARCHITECTURE, Key, keys_of

PARTS = ("model.block", "model.attention", "model.mlp", "model.norm")
FUNCTIONS = ("optimizer.name", "optimizer.schedule", "augment.function")
REQUIRED = dataclasses.MISSING  # The default of a key that has none.


def keys_for(values: Mapping[str, Any]) -> dict[str, Key]:
    """Returns the keys of a config with these values, after running the files that they name."""
    keys = keys_of(values["task"])
    names_class = any(own_code.is_reference(values.get(x)) for x in ("task", "model.name", *PARTS))
    names_function = any(is_function(values.get(x)) for x in FUNCTIONS)
    if not (names_class or names_function):
        return keys
    from vit_jax.config import signatures

    keys = signatures.with_task_keys(keys, values["task"])
    for name in FUNCTIONS:
        if name in keys and is_function(values.get(name)):
            keys = signatures.with_argument_keys(keys, name, values[name])
    named = {x: values[x] for x in ("model.name", *PARTS) if own_code.is_reference(values.get(x))}
    if named and "model.name" in keys:
        keys = signatures.with_field_keys(keys, named, ARCHITECTURE)
    return keys


def is_function(value: Any) -> bool:
    return own_code.is_reference(value) or str(value).startswith("optax:")


def with_arguments(key: str, config: ConfigDict) -> functools.partial[Any]:
    """Returns the function that this key names, with its own keys' values as arguments."""
    from vit_jax.config.signatures import argument_keys, function_of

    arguments = {x.partition(".")[2]: config[x] for x in argument_keys(key, config[key])}
    return functools.partial(function_of(key, config[key]), **arguments)
