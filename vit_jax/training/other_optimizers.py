"""Optimisers and schedules beside the default: SGD, any of optax's, and the user's own."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from vit_jax import own_code, registry
from vit_jax.config import default_config, patterns
from vit_jax.config.own_keys import with_arguments
from vit_jax.messages import InputError, cause_of, say_once
from vit_jax.training.optimizer import Maker, Optimizer, Schedule, Settings, is_decayed
from vit_jax.training.state import TrainState, states_with_own_weights

# What optax's functions call each of our `optimizer` keys.
ARGUMENT_NAMES = {
    "weight_decay": ["weight_decay"],
    "momentum": ["b1", "momentum"],
    "beta2": ["b2"],
    "momentum_dtype": ["mu_dtype", "accumulator_dtype"],
}


def sgd(settings: Settings, fraction: Schedule) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(settings.momentum, accumulator_dtype=settings.momentum_dtype),
        optax.add_decayed_weights(settings.weight_decay, is_decayed),
        optax.scale_by_learning_rate(lambda step: settings.learning_rate * fraction(step)),
    )


def other_schedule(config: ConfigDict, warmup: int, total: int) -> Schedule:
    """Returns the usual warm-up, followed by a linear decay, a constant or the user's function."""
    decays = {"linear": lambda step, steps: 1 - step / steps, "constant": lambda step, steps: 1.0}
    decay = decays.get(config.optimizer.schedule) or with_arguments("optimizer.schedule", config)

    def fraction(step: Any) -> Any:
        rising = (step + 1) / (warmup + 1)
        falling = decay(jnp.maximum(step - warmup, 0), total - warmup)
        return jnp.where(step < warmup, rising, falling)

    with own_code.blamed():
        if jax.eval_shape(fraction, jnp.int32(0)).shape:
            raise InputError(
                f"optimizer.schedule={config.optimizer.schedule} must return one number."
            )
    return fraction


def named_optimizer(config: ConfigDict, settings: Settings) -> Maker:
    """Wraps the function that `optimizer.name` names, and checks that it gives an optimiser."""
    name = config.optimizer.name
    function = with_arguments("optimizer.name", config)
    make = _maker(function, _shared_arguments(function, config.optimizer))
    try:
        with own_code.blamed():
            made = make(settings, lambda step: 1.0)
    except TypeError as error:
        raise InputError(
            f"optimizer.name={name} must take learning_rate, and arguments that can be config "
            f"keys ({error})."
        ) from error
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise InputError(f"{name} must return an optax transformation. It gave {type(made)}.")
    return make


def _shared_arguments(function: Callable[..., Any], keys: ConfigDict) -> dict[str, Any]:
    """Returns our keys as the function's arguments. A function keeps betas that we leave unset."""
    accepted = inspect.signature(function).parameters
    defaults = default_config().optimizer
    arguments: dict[str, Any] = {}
    for key, names in ARGUMENT_NAMES.items():
        is_set = keys[key] != (0 if key == "weight_decay" else defaults[key])
        taken = [accepted[name] for name in names if name in accepted]
        if is_set and not taken:
            say_once(f"Note: {keys.name} takes no {names[0]}, so optimizer.{key} has no effect.")
        if key == "momentum_dtype" and not is_set:
            continue
        for argument in taken:
            if is_set or key == "weight_decay" or argument.default is argument.empty:
                arguments[argument.name] = keys[key]
            elif argument.default != keys[key]:
                say_once(
                    f"Note: {keys.name} keeps its own {argument.name}={argument.default}, since "
                    f"optimizer.{key} is at our default of {keys[key]}. Any other value would "
                    "replace it."
                )
    return arguments


def _maker(function: Callable[..., Any], arguments: dict[str, Any]) -> Maker:
    accepted = inspect.signature(function).parameters
    masks = {name: is_decayed for name in ("mask", "weight_decay_mask") if name in accepted}

    def make(settings: Settings, fraction: Schedule) -> optax.GradientTransformation:
        made = function(
            learning_rate=lambda step: settings.learning_rate * fraction(step), **arguments, **masks
        )
        return made.gradient_transformation() if isinstance(made, optax.MultiSteps) else made

    return make


def gradients_per_step(optimizer: Optimizer, shapes: TrainState) -> int:
    """Counts the step's own gradient, and those that the optimiser asks for, as SAM does."""
    count = 1

    def grad_fn(params: Any, *_: Any) -> Any:
        nonlocal count
        count += 1
        return params

    def update(params: Any, opt_state: Any) -> Any:
        return optimizer.transformation().update(params, opt_state, params, grad_fn=grad_fn)

    jax.eval_shape(update, shapes.params, shapes.opt_state)
    return count


def check_optimizer(keys: ConfigDict, optimizer: Optimizer, shapes: TrainState) -> None:
    """Refuses unused patterns, and an optimiser that needs the loss or cannot be stored."""
    names = [name for name in shapes.params | shapes.frozen if name.startswith("params/")]
    patterns.require_used("optimizer.learning_rate_scales", keys.learning_rate_scales, names)
    if keys.name in registry.OPTIMIZERS:
        return
    try:
        with own_code.blamed():
            gradients_per_step(optimizer, shapes)
        arrays = jax.tree.leaves(shapes.opt_state)
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in arrays):
            raise TypeError("its state holds a random key")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"optimizer.name={keys.name} must need only gradients and parameters: {cause_of(error)}"
        ) from error
    has_scales = any(optimizer.scale(name) != 1 for name in shapes.params)
    if has_scales and states_with_own_weights(shapes.opt_state):
        raise InputError(
            f"{keys.name} keeps weights of its own, which a learning rate for each layer would put "
            "out of step. Set transfer.layer_decay=1, and no optimizer.learning_rate_scales but 0."
        )
