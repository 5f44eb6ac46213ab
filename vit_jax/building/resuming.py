"""A stored run in today's terms, so that it can be compared with the run that is asked for."""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path

from vit_jax.config.own_keys import REQUIRED, keys_for
from vit_jax.inference.own_modules import spec_of, stored_module
from vit_jax.messages import InputError
from vit_jax.models import specs
from vit_jax.workdir.metadata import Metadata


def extended(stored: Metadata, epochs: int, step: int) -> Metadata:
    """The run with more epochs, and a record that it was not planned so from the start."""
    if (before := stored.config["train.epochs"]) >= epochs:
        return stored
    note = {"at_step": step, "from_epochs": before, "to_epochs": epochs}
    config = stored.config | {"train.epochs": epochs}
    return dataclasses.replace(stored, config=config, extensions=[*stored.extensions, note])


def completed(stored: Metadata, today: Metadata, files: Iterable[str | Path]) -> Metadata:
    """A key or a field that is newer than the run gets its default, which is what the run had."""
    keys = keys_for(today.config)
    defaults = {name: keys[name].default for name in today.config if name in keys} | {"rules": 1}
    config = {name: x for name, x in defaults.items() if x is not REQUIRED} | stored.config
    model = stored.model
    if model["module"] == today.model["module"] == specs.CUSTOM:
        model = today.model if specs.same_description(model, today.model) else model
    else:
        with contextlib.suppress(InputError):  # Then it is another model, and is reported as one.
            model = spec_of(stored_module(stored, files, "the stored run"))
    return dataclasses.replace(stored, config=config, model=model)
