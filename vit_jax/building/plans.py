"""From the `train`, `optimizer` and `runtime` keys to a plan for the trainer."""

import difflib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config import default_config, typed
from vit_jax.messages import InputError, cause_of, say_once
from vit_jax.parallel.placement import Runtime
from vit_jax.training.optimizer import OPTIMIZERS, Maker, Settings, from_function, schedule
from vit_jax.training.state import TrainState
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
            say_once(f"Note: {name} takes no {arguments[0]}, so optimizer.{key} has no effect.")
        if key == "weight_decay" or options[key] != unset[key]:
            fixed |= dict.fromkeys(arguments, options[key])
        for own in (accepted[a] for a in arguments if a in accepted and a not in fixed):
            if own.default is own.empty:
                fixed[own.name] = options[key]
            elif own.default != options[key]:
                say_once(
                    f"Note: {name} keeps its own {own.name}={own.default}, since optimizer.{key} "
                    f"is at our default of {options[key]}. Any other value would replace it."
                )
    make = from_function(function, fixed)
    try:
        with own_code.blamed():
            made = make(settings, lambda step: 1.0)
    except TypeError as error:
        raise InputError(
            f"optimizer.name={name} must take learning_rate, and need no other argument ({error})."
        ) from error
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise InputError(f"{name} must return an optax transformation. It gave {type(made)}.")
    return make


def require_plain_updates(name: str, optimizer: Any, shapes: TrainState) -> None:
    """Some of optax's also want the loss, a function of it, or a state that cannot be stored."""
    try:
        with own_code.blamed():
            jax.eval_shape(optimizer.update, shapes.params, shapes.opt_state, shapes.params)
        if any(
            jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(shapes.opt_state)
        ):
            raise TypeError("its state holds a random key")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"optimizer.name={name} must need only gradients and parameters: {cause_of(error)}"
        ) from error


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
