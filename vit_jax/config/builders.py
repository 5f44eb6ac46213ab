"""What follows from a config: the values that a run records, its task, length and options."""

from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import models, own_code, registry
from vit_jax.config import load_config, resolve, typed
from vit_jax.config.architecture import require_layer_defaults_used
from vit_jax.config.keys import changed, flatten, nest
from vit_jax.config.own_keys import FUNCTIONS, PARTS
from vit_jax.data.sources import absolute_source, name_of_source
from vit_jax.messages import InputError, say
from vit_jax.runtime.placement import Runtime
from vit_jax.tasks.task import Task


def resolved_for_run(
    config: ConfigDict | str | Path, module: nn.Module | None, data: Any = None
) -> ConfigDict:
    """Returns the config as a run records it: complete, with absolute paths and no unused key."""
    config = load_config(config) if isinstance(config, str | Path) else resolve(config)
    source = config.data.source if data is None else name_of_source(data)
    values = flatten(config) | {"data.source": absolute_source(source)}
    if values.get("data.unlabelled"):
        values["data.unlabelled"] = absolute_source(config.data.unlabelled, "data.unlabelled")
    for key, file_and_name in own_references(config).items():
        file, _, name = file_and_name.rpartition(":")
        values[key] = f"{Path(file).expanduser().absolute()}:{name}"
    if module is not None and "model.name" in values and not config.init_from:
        from vit_jax.config.own_parts import without_unused_model_keys

        if isinstance(module, models.ViT):
            require_layer_defaults_used(module)
        values = without_unused_model_keys(values, module)
    for key, completer in registry.COMPLETERS.items():
        if changed(nest(values), key):
            values = registry.find(completer)(values)
    return nest(values)


def own_references(config: ConfigDict) -> dict[str, str]:
    """Returns the keys whose value is a `FILE.py:Name`, with those values."""
    values = flatten(config)
    keys = ("task", "model.name", "runtime.writer", *FUNCTIONS, *PARTS)
    return {key: values[key] for key in keys if own_code.is_reference(values.get(key))}


def total_steps(config: ConfigDict, steps_per_epoch: int) -> int:
    return config.train.steps or config.train.epochs * steps_per_epoch


def build_runtime(config: ConfigDict) -> Runtime:
    """Reads the `runtime` keys. A user's own model has no `model.skip_unread`, and gets True."""
    is_for_images = config.task not in registry.OTHER_FEATURES
    skip_unread = flatten(config).get("model.skip_unread", is_for_images)
    return typed(Runtime, config.runtime, skip_unread=skip_unread)


def task_class(name: str) -> Any:
    return registry.find(registry.TASKS[name]) if name in registry.TASKS else own_code.find(name)


def build_task(config: ConfigDict) -> Task:
    cls = task_class(config.task)
    if own_code.is_reference(config.task):
        from vit_jax.tasks.checks import check_methods

        check_methods(cls, config.task)
    settings = config.loss.to_dict() if "loss" in config else {}
    if hasattr(cls, "label_smoothing"):
        settings["label_smoothing"] = config.train.label_smoothing
    elif config.train.label_smoothing:
        say("Note: this task has no use for the config's train.label_smoothing.")
    if changed(config, "data.balance_classes") and not cls.categorical:
        raise InputError("data.balance_classes needs a task whose labels are classes.")
    need_labels = ("augment.mixup", "augment.cutmix", "data.balance", "transfer.method")
    if cls.labels == "optional" and (unfit := changed(config, *need_labels)):
        raise InputError(f"{', '.join(unfit)} needs a label for every image. Leave it out.")
    return cls.from_config(config, **settings)
