"""The learning-rate schedule and the optimiser."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config import default_config, patterns, typed
from vit_jax.config.builders import total_steps
from vit_jax.config.own_keys import is_function, with_arguments
from vit_jax.messages import InputError, cause_of, say_once
from vit_jax.training.muon import muon
from vit_jax.training.step import keepers

Schedule = Callable[[Any], Any]  # From the step to a learning rate, or to a fraction of its peak.
# With the seed, these are arguments of the compiled step, so that changing them compiles nothing.
TRACED = ("learning_rate", "muon_learning_rate", "weight_decay")


def schedule(config: ConfigDict, steps_per_epoch: int, total: int = 0) -> Schedule:
    """The fraction of the peak learning rate at each step. It takes Python numbers and arrays.

    `total` is the run's number of steps, where that is not the config's epochs or steps.
    """
    total, keys = total or total_steps(config, steps_per_epoch), config.optimizer
    warmup = min(keys.warmup_steps or round(keys.warmup_epochs * steps_per_epoch), total // 5)
    own = with_arguments("optimizer.schedule", config) if is_function(keys.schedule) else None

    def fraction(step: Any) -> Any:
        is_number = isinstance(step, int) and not own
        cos, least = (math.cos, min) if is_number else (jnp.cos, jnp.minimum)
        done = (step - warmup) / (total - warmup)
        decays = {"cosine": (1 + cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        decayed = (
            own(jnp.maximum(step - warmup, 0), total - warmup) if own else decays[keys.schedule]
        )
        rising = (step + 1) / (warmup + 1)
        planned = (step < warmup) * rising + (step >= warmup) * decayed
        limit = (step + 1) / (keys.min_warmup_steps + 1)
        return least(planned, limit) if keys.min_warmup_steps else planned

    return fraction


@dataclasses.dataclass(frozen=True)
class Settings:
    """The config keys of the same names. The first three may be traced."""

    learning_rate: Any
    muon_learning_rate: Any
    weight_decay: Any
    momentum: float
    beta2: float
    clip_norm: float
    momentum_dtype: str = "float32"
    devices: Any = None  # For Muon, which divides its work among them.

    def decayed(self, params: Any) -> dict[str, bool]:
        """Biases, norms, positions and learned tokens are left out of weight decay."""
        return {
            name: name.endswith(("/kernel", "/embedding")) or self._is_plain_matrix(name, x)
            for name, x in params.items()
        }

    def hidden(self, params: Any) -> dict[str, bool]:
        """Muon is for the matrices inside a model, convolutions too. Heads and tables are not."""
        return {
            name: (name.endswith("/kernel") or self._is_plain_matrix(name, x))
            and not re.search(r"head/\w+$", name)
            for name, x in params.items()
        }

    def _is_plain_matrix(self, name: str, x: Any) -> bool:
        """A matrix that a layer made with `self.param`, and not with a Dense or a Conv."""
        table = re.search("embed|pos|token|table|bias|scale|register", name.rpartition("/")[2])
        shape: Any = getattr(x, "shape", ())  # In a partition, the others' parameters are blanks.
        return len(shape) > 1 and min(shape[0], shape[-1]) > 1 and not table


Maker = Callable[[Settings, Schedule], optax.GradientTransformation]


def _adamw(s: Settings, fraction: Schedule) -> optax.GradientTransformation:
    learning_rate = _times(s.learning_rate, fraction)
    return optax.adamw(
        learning_rate,
        s.momentum,
        s.beta2,
        mu_dtype=s.momentum_dtype,
        weight_decay=s.weight_decay,
        mask=s.decayed,
    )


def _sgd(s: Settings, fraction: Schedule) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(s.momentum, accumulator_dtype=s.momentum_dtype),
        optax.add_decayed_weights(s.weight_decay, s.decayed),
        optax.scale_by_learning_rate(_times(s.learning_rate, fraction)),
    )


def _muon(s: Settings, fraction: Schedule) -> optax.GradientTransformation:
    def labels(params: Any) -> dict[str, str]:
        return {name: "muon" if inner else "adamw" for name, inner in s.hidden(params).items()}

    hidden = muon(
        _times(s.muon_learning_rate, fraction),
        s.momentum,
        s.weight_decay,
        s.momentum_dtype,
        s.devices,
    )
    return optax.partition({"muon": hidden, "adamw": _adamw(s, fraction)}, labels)


OPTIMIZERS: dict[str, Maker] = {"adamw": _adamw, "muon": _muon, "sgd": _sgd}


def from_function(function: Callable[..., Any], fixed: dict[str, Any]) -> Maker:
    """For optax's optimisers and the user's. Each gets those `fixed` arguments that it takes."""
    accepted = inspect.signature(function).parameters

    def make(s: Settings, fraction: Schedule) -> optax.GradientTransformation:
        offered = fixed | {"mask": s.decayed, "weight_decay_mask": s.decayed}
        arguments = {name: value for name, value in offered.items() if name in accepted}
        made = function(learning_rate=_times(s.learning_rate, fraction), **arguments)
        return made.gradient_transformation() if isinstance(made, optax.MultiSteps) else made

    return make


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The config's optimiser, from which optax transformations are made."""

    make: Maker
    settings: Settings
    schedule: Schedule
    scale: Callable[[str], float]  # Each parameter's learning rate, as a multiple of the config's.
    total_steps: int

    def transformation(self, **traced: Any) -> optax.GradientTransformationExtraArgs:
        """`traced` replace some of the settings, so that one compiled step serves any values."""
        settings = dataclasses.replace(self.settings, **traced)
        clip = (
            optax.clip_by_global_norm(settings.clip_norm)
            if settings.clip_norm
            else optax.identity()
        )

        def by_layer(updates: Any, _: Any) -> Any:
            return {name: self.scale(name) * update for name, update in updates.items()}

        chain = optax.chain(clip, self.make(settings, self.schedule), optax.stateless(by_layer))

        def update(grads: Any, state: Any, params: Any = None, grad_fn: Any = None) -> Any:
            def clipped(*arguments: Any) -> Any:
                return clip.update(grad_fn(*arguments), optax.EmptyState())[0]

            return chain.update(grads, state, params, grad_fn=grad_fn and clipped)

        return optax.GradientTransformationExtraArgs(chain.init, update)  # type: ignore[arg-type]

    def learning_rate(self, step: int) -> float | None:
        return applied_learning_rate(self.make, self.settings, self.schedule, step)


def build_optimizer(
    config: ConfigDict, steps_per_epoch: int, scales: Mapping[str, float] = {}, total: int = 0
) -> Optimizer:
    """`scales` are the model's multiples of the learning rate. For `total`, see `schedule`."""
    settings, total = (
        typed(Settings, config.optimizer),
        total or total_steps(config, steps_per_epoch),
    )
    make = OPTIMIZERS.get(config.optimizer.name) or _named(config, settings)

    def scale(name: str) -> float:
        return scales.get(name, 1.0) * patterns.factor(config.optimizer.learning_rate_scales, name)

    return Optimizer(make, settings, schedule(config, steps_per_epoch, total), scale, total)


def applied_learning_rate(
    make: Maker, settings: Settings, fraction: Schedule, step: int
) -> float | None:
    """The learning rate at this step, or None where the optimiser does not show it.

    A user's function may rescale or ignore our schedule, so this reads the scalings in its chain.
    """
    if make in OPTIMIZERS.values():
        return float(settings.learning_rate * fraction(step))

    def factors(update: Any) -> list[float]:
        inner = inspect.getclosurevars(update).nonlocals if inspect.isfunction(update) else {}
        match getattr(update, "__qualname__", "").partition(".")[0]:
            case "chain":
                return [x for each in inner["update_fns"] for x in factors(each)]
            case "with_extra_args_support":
                return factors(inner["tx"].update)
            case "scale_by_schedule":
                return [float(inner["step_size_fn"](jnp.int32(step)))]
            case "scale":
                return [float(inner["step_size"])]
        return []

    found = factors(make(settings, fraction).update)
    # The learning rate's own factor turns the gradient round. Without it, these are other factors.
    descends = math.prod(math.copysign(1, x) for x in found) < 0
    return -math.prod(found) if descends else None


def _times(peak: Any, fraction: Schedule) -> Schedule:
    return lambda step: peak * fraction(step)


# Optimisers from optax, and from the user's own file.


def _named(config: ConfigDict, settings: Settings) -> Maker:
    """Wraps an optimiser of optax or of the user's.

    It keeps its betas unless the config sets them.
    """
    options, name, unset = config.optimizer, config.optimizer.name, default_config().optimizer
    function = with_arguments("optimizer.name", config)
    accepted = inspect.signature(function).parameters
    fixed: dict[str, float] = {}
    keys = {"weight_decay": ["weight_decay"], "momentum": ["b1", "momentum"], "beta2": ["b2"]}
    if options.momentum_dtype != unset.momentum_dtype:
        keys["momentum_dtype"] = ["mu_dtype", "accumulator_dtype"]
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
            f"optimizer.name={name} must take learning_rate, and arguments that can be config "
            f"keys ({error})."
        ) from error
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise InputError(f"{name} must return an optax transformation. It gave {type(made)}.")
    return make


def gradients_per_step(optimizer: Optimizer, shapes: Any) -> int:
    """Counts the step's own gradient, and those that the optimiser asks for, as SAM does."""
    calls = [None]

    def update(params: Any, opt_state: Any) -> Any:
        def grad_fn(params: Any, *_: Any) -> Any:
            calls.append(None)
            return params

        return optimizer.transformation().update(params, opt_state, params, grad_fn=grad_fn)

    jax.eval_shape(update, shapes.params, shapes.opt_state)
    return len(calls)


def check_optimizer(keys: ConfigDict, optimizer: Optimizer, shapes: Any) -> None:
    """Refuses an optimiser that has nothing to train, needs the loss, or cannot be stored."""
    names = [name for name in shapes.params | shapes.frozen if name.startswith("params/")]
    patterns.require_used("optimizer.learning_rate_scales", keys.learning_rate_scales, names)
    if not shapes.params:
        raise InputError("Every parameter is frozen, so there is nothing to train. Freeze less.")
    if is_function(keys.schedule):
        with own_code.blamed():
            found = jax.eval_shape(optimizer.schedule, jnp.int32(0))
        if found.shape:
            raise InputError(f"optimizer.schedule={keys.schedule} must return one number.")
    if keys.name in OPTIMIZERS:
        return
    try:
        with own_code.blamed():
            gradients_per_step(optimizer, shapes)
        if any(
            jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(shapes.opt_state)
        ):
            raise TypeError("its state holds a random key")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"optimizer.name={keys.name} must need only gradients and parameters: {cause_of(error)}"
        ) from error
    if keepers(shapes.opt_state) and any(optimizer.scale(name) != 1 for name in shapes.params):
        raise InputError(
            f"{keys.name} keeps weights of its own, which a learning rate for each layer would put "
            "out of step. Set transfer.layer_decay=1, and no optimizer.learning_rate_scales but 0."
        )
