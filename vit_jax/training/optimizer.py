"""The learning-rate schedule and the optimiser."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from vit_jax.training.muon import muon

Rate = Callable[[Any], Any]


def schedule(config: ConfigDict, steps_per_epoch: int) -> Rate:
    """The share of the peak learning rate at each step. It takes Python numbers and arrays."""
    total = config.train.epochs * steps_per_epoch
    warmup = min(round(config.optimizer.warmup_epochs * steps_per_epoch), total // 5)

    def share(step: Any) -> Any:
        cos, least = (math.cos, min) if isinstance(step, int) else (jnp.cos, jnp.minimum)
        done = (step - warmup) / (total - warmup)
        decayed = {"cosine": (1 + cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        rising = (step + 1) / (warmup + 1)
        planned = (step < warmup) * rising + (step >= warmup) * decayed[config.optimizer.schedule]
        return least(planned, (step + 1) / (config.optimizer.min_warmup_steps + 1))

    return share


@dataclasses.dataclass(frozen=True)
class Settings:
    """The config keys of the same names. The first three may be traced."""

    learning_rate: Any
    muon_learning_rate: Any
    weight_decay: Any
    momentum: float
    beta2: float
    clip_norm: float
    rules: int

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
        return self.rules > 1 and len(shape) > 1 and min(shape[0], shape[-1]) > 1 and not table


Maker = Callable[[Settings, Rate], optax.GradientTransformation]


def _adamw(s: Settings, share: Rate) -> optax.GradientTransformation:
    rate = _times(s.learning_rate, share)
    return optax.adamw(rate, s.momentum, s.beta2, weight_decay=s.weight_decay, mask=s.decayed)


def _sgd(s: Settings, share: Rate) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(s.momentum),
        optax.add_decayed_weights(s.weight_decay, s.decayed),
        optax.scale_by_learning_rate(_times(s.learning_rate, share)),
    )


def _muon(s: Settings, share: Rate) -> optax.GradientTransformation:
    def labels(params: Any) -> dict[str, str]:
        return {name: "muon" if inner else "adamw" for name, inner in s.hidden(params).items()}

    hidden = muon(_times(s.muon_learning_rate, share), s.momentum, s.weight_decay)
    return optax.partition({"muon": hidden, "adamw": _adamw(s, share)}, labels)


OPTIMIZERS: dict[str, Maker] = {"adamw": _adamw, "muon": _muon, "sgd": _sgd}


def from_function(function: Callable[..., Any], fixed: dict[str, Any]) -> Maker:
    """For optax's optimisers and the user's. Each gets those `fixed` arguments that it takes."""
    accepted = inspect.signature(function).parameters

    def make(s: Settings, share: Rate) -> optax.GradientTransformation:
        offered = fixed | {"mask": s.decayed, "weight_decay_mask": s.decayed}
        arguments = {name: value for name, value in offered.items() if name in accepted}
        made = function(learning_rate=_times(s.learning_rate, share), **arguments)
        return made.gradient_transformation() if isinstance(made, optax.MultiSteps) else made

    return make


def build_optimizer(
    make: Maker, settings: Settings, share: Rate, rate_scale: Callable[[str], float] = lambda _: 1.0
) -> optax.GradientTransformationExtraArgs:
    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()

    def by_layer(updates: Any, _: Any) -> Any:
        return {name: rate_scale(name) * update for name, update in updates.items()}

    return optax.chain(clip, make(settings, share), optax.stateless(by_layer))


def applied_rate(make: Maker, settings: Settings, share: Rate, step: int) -> float | None:
    """The learning rate at this step, or None where the optimiser does not show it.

    A user's function may rescale or ignore our schedule, so this reads the scalings in its chain.
    """
    if make in OPTIMIZERS.values():
        return settings.learning_rate * share(step)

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

    found = factors(make(settings, share).update)
    # The learning rate's own factor turns the gradient round. Without it, these are other factors.
    descends = math.prod(math.copysign(1, x) for x in found) < 0
    return -math.prod(found) if descends else None


def _times(peak: Any, share: Rate) -> Rate:
    return lambda step: peak * share(step)
