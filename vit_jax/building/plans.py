"""From the `train`, `optimizer` and `runtime` keys to a plan for the trainer."""

import difflib
import inspect
from typing import Any

import optax
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config import default_config, typed
from vit_jax.messages import InputError, say
from vit_jax.parallel.placement import Runtime
from vit_jax.training.optimizer import OPTIMIZERS, Maker, Settings, from_function, schedule
from vit_jax.training.trainer import Plan


def build_plan(config: ConfigDict, steps_per_epoch: int) -> Plan:
    settings = typed(Settings, config.optimizer, rules=config.rules)
    return typed(
        Plan,
        config.train,
        config.runtime,
        seed=config.seed,
        runtime=typed(Runtime, config.runtime),
        optimizer=OPTIMIZERS.get(config.optimizer.name) or _named(config.optimizer, settings),
        settings=settings,
        schedule=schedule(config, steps_per_epoch),
    )


def _named(options: ConfigDict, settings: Settings) -> Maker:
    """It gets the weight decay. It keeps its own betas, unless the config has changed ours."""
    name, unset = options.name, default_config().optimizer
    function = own_code.find(name) if own_code.is_reference(name) else _from_optax(name)
    accepted = inspect.signature(function).parameters
    fixed: dict[str, float] = {}
    keys = {"weight_decay": ["weight_decay"], "momentum": ["b1", "momentum"], "beta2": ["b2"]}
    for key, arguments in keys.items():
        if (
            options[key] != (0 if key == "weight_decay" else unset[key])
            and not accepted.keys() & arguments
        ):
            say(f"Note: {name} takes no {arguments[0]}, so optimizer.{key} has no effect.")
        if key == "weight_decay" or options[key] != unset[key]:
            fixed |= dict.fromkeys(arguments, options[key])
    make = from_function(function, fixed)
    try:
        with own_code.blamed():
            made = make(settings, lambda step: 1.0)
    except TypeError as error:
        raise InputError(
            f"optimizer.name={name} must take learning_rate, and need no other argument ({error})."
        ) from error
    if not isinstance(made, optax.GradientTransformation):
        raise InputError(f"{name} must return an optax transformation. It gave {type(made)}.")
    return make


def _from_optax(name: str) -> Any:
    offered = {
        f"optax:{found}": function
        for home in (optax.contrib, optax)
        for found, function in vars(home).items()
        if inspect.isfunction(function)
        and "learning_rate" in inspect.signature(function).parameters
    }
    if name not in offered:
        close = difflib.get_close_matches(f"optax:{name.removeprefix('optax:')}", offered, 2, 0.85)
        raise InputError(
            f"optimizer.name={name} is unknown."
            + f" Did you mean {' or '.join(close)}?" * bool(close)
            + f" Use {', '.join(OPTIMIZERS)}, optax:NAME or FILE.py:name."
        )
    return offered[name]
