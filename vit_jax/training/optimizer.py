"""The learning-rate schedule and the optimiser."""

import math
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


def build_optimizer(
    config: ConfigDict, share: Rate, rate_scale: Callable[[str], float] = lambda _: 1.0
) -> optax.GradientTransformationExtraArgs:
    options = config.optimizer

    def rate(step: Any) -> Any:
        return options.learning_rate * share(step)

    def matrices(params: Any) -> dict[str, bool]:
        # Biases, norms, positions and the class token are left out of weight decay.
        return {name: name.endswith(("/kernel", "/embedding")) for name in params}

    optimizer = optax.adamw(
        rate, options.momentum, options.beta2, weight_decay=options.weight_decay, mask=matrices
    )
    if options.name == "sgd":
        optimizer = optax.chain(
            optax.trace(options.momentum),
            optax.add_decayed_weights(options.weight_decay, matrices),
            optax.scale_by_learning_rate(rate),
        )
    if options.name == "muon":
        hidden = muon(
            lambda step: options.muon_learning_rate * share(step),
            options.momentum,
            options.weight_decay,
        )
        optimizer = optax.partition({"muon": hidden, "adamw": optimizer}, muon_labels)
    clip = optax.clip_by_global_norm(options.clip_norm) if options.clip_norm else optax.identity()

    def by_layer(updates: Any, _: Any) -> Any:
        return {name: rate_scale(name) * update for name, update in updates.items()}

    return optax.chain(clip, optimizer, optax.stateless(by_layer))


def muon_labels(params: Any) -> dict[str, str]:
    """Muon is for the matrices inside a model, convolutions too. Heads and embeddings are not."""
    return {
        name: "muon" if name.endswith("/kernel") and not name.endswith("head/kernel") else "adamw"
        for name in params
    }
