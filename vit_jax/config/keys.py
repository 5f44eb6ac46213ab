"""What a config key is, and the keys that every run has. Other tables add more.

The comment beside or above a key is its meaning in `docs/reference/keys.md`.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ml_collections import ConfigDict

from vit_jax import registry
from vit_jax.messages import InputError
from vit_jax.own_code import is_reference

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Key:
    default: Any  # The key has the default's type.
    accepts: Callable[[Any], bool] = lambda _: True
    expected: str = ""
    kind: type | None = None  # For a key whose default does not show its type.


def at_least(low: float, default: float) -> Key:
    return Key(default, lambda value: low <= value < math.inf, f"{low} or more")


def positive(default: float) -> Key:
    return Key(default, lambda value: 0 < value < math.inf, "more than 0")


def fraction(default: float) -> Key:
    return Key(default, lambda value: 0 <= value < 1, "at least 0 and less than 1")


def between(low: float, high: float, default: float) -> Key:
    return Key(default, lambda value: low <= value <= high, f"from {low} to {high}")


def one_of(*choices: Any) -> Key:
    """Returns a key that takes one of these choices. The first is the default."""
    return Key(choices[0], choices.__contains__, "one of " + ", ".join(map(str, choices)))


def or_own(*choices: str) -> Key:
    """Returns a key that takes one of these choices, or something from the user's own file."""
    expected = f"one of {', '.join(choices)}, or FILE.py:Name" if any(choices) else "FILE.py:name"
    return Key(choices[0], lambda value: value in choices or is_reference(value), expected)


def counts(low: int, high: int, most: int) -> Key:
    def accepts(values: tuple[int, ...]) -> bool:
        return len(values) <= most and all(low <= n <= high for n in values)

    return Key((), accepts, f"up to {most} numbers from {low} to {high}, as 2,4")


def image_size() -> Key:
    def accepts(sides: tuple[int, ...]) -> bool:
        return len(sides) in (0, 2) and all(0 < side <= MAX_SIDE for side in sides)

    return Key((), accepts, f"a size such as 32 or 32x48, up to {MAX_SIDE}")


def _are_factors(text: str) -> bool:
    words = re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()
    return all(re.fullmatch(r".+=(\d+\.?\d*|\.\d+)(e-?\d)?", word) for word in words)


def _is_optimizer(name: str) -> bool:
    return name.isidentifier() or name.startswith("optax:") or is_reference(name)


MAX_DEPTH = 512  # ViT-22B has 48 blocks of width 6,144.
MAX_WIDTH = 2**15
MAX_SIDE = 4096
ARCHITECTURE = ("model.", "stem.", "init.")  # The sections that describe one of our own models.
PRECISIONS = ("float32", "bfloat16", "int8")  # A trained model can be run in any of these.

COMMON = {
    # Draws the initial weights, the order of the examples, the augmentation and dropout.
    "seed": between(0, 2**32 - 1, 0),
    # The data to train on: a folder, a table, shards, `digits`, `tfds:NAME` or `FILE.py:name`.
    "data.source": Key(""),
    "data.val_fraction": fraction(0.0),  # The fraction of the training split to hold out as `val`.
    "data.train_limit": at_least(0, 0),  # Train on a sample of this many examples. 0: on all.
    # Score a sample of this many examples from each held-out split. 0: all of them.
    "data.eval_limit": at_least(0, 0),
    # Picks `val`, the folds and the limits' samples, so that runs of any `seed` share them.
    "data.split_seed": between(0, 2**32 - 1, 0),
    # Score the test split. False while tuning: only `val` is seen, and is held out if need be.
    "data.score_test": Key(True),
    # Score examples even if they are in `train` too, or an earlier model trained on them.
    "data.score_seen": Key(False),
    "train.epochs": at_least(1, 20),  # The number of passes over the training split.
    "train.steps": at_least(0, 0),  # The run's length in steps, in place of the epochs. 0: unset.
    # The run's length as a budget of compute, in place of the epochs or steps. 0: unset.
    "train.tflop": at_least(0, 0.0),
    "train.batch_size": at_least(1, 128),  # Examples for each update, over all devices and hosts.
    # The number of micro-batches that a batch is cut into, to save memory.
    "train.accumulate": between(1, 2**16, 1),
    # The type of a step's products. Weights stay float32. `auto`: the faster on this machine.
    "train.precision": one_of("float32", "bfloat16", "auto"),
    # Label smoothing: the fraction of each target that is spread over all the classes.
    "train.label_smoothing": fraction(0.0),
    # The decay of a moving average of the weights, which is then the model. 0: no average.
    "train.ema_decay": fraction(0.0),
    "train.log_every": at_least(1, 50),  # The number of steps between lines of `metrics.jsonl`.
    "train.checkpoint_every": at_least(1, 500),  # The number of steps between checkpoints.
    "train.keep_every": at_least(0, 0),  # Keep every Nth step's model, as `kept/STEP`. 0: none.
    "train.eval_every_epochs": at_least(0, 1),  # Epochs between evaluations. 0: only at the end.
    "train.keep_best": Key(False),  # Make the best weights on `val` the model, not the last ones.
    "train.patience": at_least(0, 0),  # Stop after N evaluations with no better `val`. 0: never.
    # The optimiser. Muon trains the weight matrices, and leaves the other parameters to AdamW.
    "optimizer.name": Key("adamw", _is_optimizer, "adamw, muon, sgd, optax:NAME or FILE.py:name"),
    # The peak learning rate. With Muon, this is the rate of the parameters that AdamW trains.
    "optimizer.learning_rate": positive(3e-4),
    # Multiples of the learning rate, by patterns of parameter names. A multiple of 0 freezes.
    "optimizer.learning_rate_scales": Key("", _are_factors, "a list such as head=10,block_*=0.1"),
    "optimizer.muon_learning_rate": positive(0.02),  # The peak learning rate of Muon.
    "optimizer.momentum": fraction(0.9),  # The momentum of SGD and Muon, and Adam's first beta.
    "optimizer.momentum_dtype": one_of("float32", "bfloat16"),  # The type that stores momentum.
    "optimizer.beta2": fraction(0.999),  # Adam's second beta: the decay of the squared gradients.
    "optimizer.weight_decay": at_least(0, 0.05),  # Decoupled weight decay, on the matrices only.
    # The length of the learning rate's warm-up. It shrinks to a fifth of the run if it is longer.
    "optimizer.warmup_epochs": at_least(0, 1.0),
    "optimizer.warmup_steps": at_least(0, 0),  # The warm-up's length in steps instead. 0: unset.
    # The warm-up is never steeper than over this many steps, so a shorter run never peaks.
    "optimizer.min_warmup_steps": at_least(0, 0),
    # The shape of the learning rate's decay, after the warm-up.
    "optimizer.schedule": or_own("cosine", "linear", "constant"),
    "optimizer.clip_norm": at_least(0, 0.0),  # The gradient's largest global norm. 0: no limit.
    # The number of devices to use on this host. 0: every accelerator, or one for each CPU core.
    "runtime.devices": between(0, 256, 0),
    "runtime.micro_batch": at_least(0, 0),  # Examples at a time on one device. 0: automatic.
    "runtime.fast_layers": Key(True),  # Use faster kernels that compute the same layers.
    "runtime.remat": Key(False),  # Recompute each block in the backward pass, to save memory.
    "runtime.shard_parameters": Key(False),  # Give each device a slice of the training state.
    "runtime.tensorboard": Key(True),  # Write TensorBoard's logs, which imports TensorFlow.
    "runtime.writer": or_own(""),  # Your function from the workdir to a clu `MetricWriter`.
    "runtime.coordinator": Key(""),  # For many hosts: `auto`, or the first one's `HOST:PORT`.
    # The address that the first host listens on. Empty: the coordinator's, and no other.
    "runtime.listen_on": Key(""),
    # The number of processes, if `runtime.coordinator` is a `HOST:PORT`.
    "runtime.num_processes": between(0, 2**16, 0),
    "runtime.process_id": at_least(0, 0),  # Which process this is, counted from 0.
}


def keys_of(task: str) -> dict[str, Key]:
    """Returns a task's keys. `own_keys.py` adds those that the user's own classes bring."""
    if not (task in registry.TASKS or is_reference(task)):
        raise InputError(
            f"task={task!r} is unknown. Use {', '.join(registry.TASKS)} or FILE.py:Name."
        )
    keys = {"task": one_of(task)} | COMMON  # What the model learns: its targets, loss and scores.
    if task not in registry.OTHER_FEATURES:
        keys |= registry.module("config.image_keys").KEYS
    for feature in features_of(task):
        keys |= registry.module(f"{feature}.keys").KEYS
    # The next tasks have no `loss` keys. Asking them would import JAX before a config is checked.
    if task == "classification" or task in registry.OTHER_FEATURES or is_reference(task):
        return keys
    cls = registry.find(registry.TASKS[task])
    for name, default in cls.settings().items():
        limits = cls.limits.get(name)
        keys[f"loss.{name}"] = between(limits[0], limits[1], default) if limits else Key(default)
    return keys


def features_of(task: str) -> list[str]:
    """Lists the features that add keys to a task's config."""
    is_other = task in registry.OTHER_FEATURES
    return [registry.OTHER_FEATURES[task]] if is_other else registry.IMAGE_FEATURES


def changed(config: ConfigDict, *prefixes: str) -> list[str]:
    """Lists the keys with these prefixes that are not at their defaults, each as KEY=VALUE."""
    keys = keys_of(config.task)
    values = {name: value for name, value in flatten(config).items() if name.startswith(prefixes)}
    return [
        f"{name}={value}"
        for name, value in values.items()
        if name not in keys or value != keys[name].default
    ]


def uses_keys_of(config: ConfigDict, feature: str) -> bool:
    return bool(changed(config, *registry.module(f"{feature}.keys").KEYS))


def nest(values: dict[str, Any]) -> ConfigDict:
    """Makes a locked config from dotted keys. `loading.resolve` checks the types."""
    config = ConfigDict(type_safe=False)
    for name, value in values.items():
        section, _, key = name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[key] = value
    return config.lock()


def flatten(config: ConfigDict | dict[str, Any]) -> dict[str, Any]:
    """Returns the config's values by dotted key."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | dict):
            values |= {f"{name}.{key}": inner for key, inner in flatten(value).items()}
        else:
            values[name] = value
    return values


def default_config(task: str = "classification") -> ConfigDict:
    """Returns the config that a config file starts from. A mistyped key is an error in it."""
    return nest({name: key.default for name, key in keys_of(task).items()})


def typed(kind: type[T], *sections: ConfigDict, **others: Any) -> T:
    """Builds a dataclass from the keys of these config sections that are named like its fields."""
    values = {name: value for section in sections for name, value in section.items()} | others
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: values[field.name] for field in fields if field.name in values})
