"""From the keys `task` and `loss` to the task that they describe."""

from typing import Any

from ml_collections import ConfigDict

from vit_jax import own_code, registry
from vit_jax.config.keys import changed
from vit_jax.messages import InputError, say
from vit_jax.tasks.task import Task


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
