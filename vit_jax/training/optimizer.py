"""The optimiser and its schedule. The default is AdamW, with warm-up and cosine decay."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from vit_jax import registry
from vit_jax.config import typed
from vit_jax.config.builders import total_steps
from vit_jax.training.state import Flat

Schedule = Callable[[Any], Any]  # From the step to a learning rate, or to a fraction of its peak.
# With the seed, these are arguments of the compiled step, so that changing them compiles nothing.
TRACED = ("learning_rate", "muon_learning_rate", "weight_decay")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The config's `optimizer` keys of the same names. Those in `TRACED` may be arrays."""

    learning_rate: Any
    muon_learning_rate: Any
    weight_decay: Any
    momentum: float
    beta2: float
    clip_norm: float
    momentum_dtype: str = "float32"
    devices: Any = None  # An optimiser may divide its work among these.


def adamw(settings: Settings, fraction: Schedule) -> optax.GradientTransformation:
    return optax.adamw(
        learning_rate=lambda step: settings.learning_rate * fraction(step),
        b1=settings.momentum,
        b2=settings.beta2,
        mu_dtype=settings.momentum_dtype,
        weight_decay=settings.weight_decay,
        mask=is_decayed,
    )


def warmup_cosine(warmup: int, total: int) -> Schedule:
    """Rises in a straight line to 1, and then falls to 0 along half a cosine."""
    return optax.warmup_cosine_decay_schedule(
        init_value=1 / (warmup + 1),  # Above 0, so that the first step learns something too.
        peak_value=1.0,
        warmup_steps=warmup,
        decay_steps=total,
    )


def schedule(config: ConfigDict, steps_per_epoch: int, total: int = 0) -> Schedule:
    """Returns a function from the step to the fraction of the peak learning rate.

    `total` is the run's number of steps, where that is not the config's epochs or steps.
    """
    keys = config.optimizer
    total = total or total_steps(config, steps_per_epoch)
    warmup = min(keys.warmup_steps or round(keys.warmup_epochs * steps_per_epoch), total // 5)
    if keys.schedule == "cosine":
        fraction = warmup_cosine(warmup, total)
    else:
        fraction = registry.find(registry.ANY_SCHEDULE)(config, warmup, total)
    if not keys.min_warmup_steps:
        return fraction
    return lambda step: jnp.minimum(fraction(step), (step + 1) / (keys.min_warmup_steps + 1))


def is_decayed(params: Flat) -> dict[str, bool]:
    """Says which parameters have weight decay. Biases, norms, positions and tokens have none."""
    return {
        name: name.endswith(("/kernel", "/embedding")) or is_plain_matrix(name, x)
        for name, x in params.items()
    }


def is_plain_matrix(name: str, param: Any) -> bool:
    """Says whether this is a weight matrix that a layer made itself, with `self.param`."""
    is_table = re.search("embed|pos|token|table|bias|scale|register", name.rpartition("/")[2])
    # `optax.partition` passes placeholders, with no shape, for other optimisers' parameters.
    shape: Any = getattr(param, "shape", ())
    return len(shape) > 1 and min(shape[0], shape[-1]) > 1 and not is_table


Maker = Callable[[Settings, Schedule], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The config's optimiser, from which optax transformations are made."""

    make: Maker
    settings: Settings
    schedule: Schedule
    scale: Callable[[str], float]  # Each parameter's learning rate, as a multiple of the config's.
    total_steps: int
    follows_schedule: bool  # A user's own function may rescale the learning rate, or ignore it.

    def transformation(self, **traced: Any) -> optax.GradientTransformationExtraArgs:
        """Chains clipping, the optimiser and each layer's scale. `traced` replace some settings."""
        settings = dataclasses.replace(self.settings, **traced)
        clip = optax.identity()
        if settings.clip_norm:
            clip = optax.clip_by_global_norm(settings.clip_norm)

        def by_layer(updates: Any, _: Any) -> Any:
            return {name: self.scale(name) * update for name, update in updates.items()}

        chain = optax.chain(clip, self.make(settings, self.schedule), optax.stateless(by_layer))

        def update(grads: Any, state: Any, params: Any = None, grad_fn: Any = None) -> Any:
            def clipped(*arguments: Any) -> Any:
                return clip.update(grad_fn(*arguments), optax.EmptyState())[0]

            return chain.update(grads, state, params, grad_fn=grad_fn and clipped)

        return optax.GradientTransformationExtraArgs(chain.init, update)  # type: ignore[arg-type]

    def learning_rate(self, step: int) -> float | None:
        """Returns the learning rate at this step, or None if only the optimiser knows it."""
        if not self.follows_schedule:
            return None
        return self.settings.learning_rate * float(self.schedule(step))


def build_optimizer(
    config: ConfigDict, steps_per_epoch: int, scales: Mapping[str, float] = {}, total: int = 0
) -> Optimizer:
    """`scales` are the model's multiples of the learning rate. For `total`, see `schedule`."""
    keys = config.optimizer
    settings = typed(Settings, keys)
    total = total or total_steps(config, steps_per_epoch)
    if keys.name in registry.OPTIMIZERS:
        make = registry.find(registry.OPTIMIZERS[keys.name])
    else:
        make = registry.find(registry.ANY_OPTIMIZER)(config, settings)

    def scale(name: str) -> float:
        if not keys.learning_rate_scales:
            return scales.get(name, 1.0)
        from vit_jax.config import patterns

        return scales.get(name, 1.0) * patterns.factor(keys.learning_rate_scales, name)

    follows_schedule = keys.name in registry.OPTIMIZERS or keys.name.startswith("optax:")
    fraction = schedule(config, steps_per_epoch, total)
    return Optimizer(make, settings, fraction, scale, total, follows_schedule)
