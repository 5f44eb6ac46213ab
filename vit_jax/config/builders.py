"""From config keys to the objects that they describe: the task, the model and the options."""

from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import models, own_code
from vit_jax.config import load_config, resolve, typed
from vit_jax.config.architecture import build_image_model as build_image_model
from vit_jax.config.architecture import require_layer_defaults_used
from vit_jax.config.combinations import changed
from vit_jax.config.keys import flatten, nest
from vit_jax.config.own_keys import ARCHITECTURE, FUNCTIONS, PARTS
from vit_jax.data.sources import FROM_PYTHON, absolute_source, is_loose, name_of_source
from vit_jax.messages import InputError, say
from vit_jax.runtime.placement import Runtime
from vit_jax.tasks import IMAGE_TASKS, Task


def resolved_for_run(
    config: ConfigDict | str | Path, module: nn.Module | None, data: Any = None
) -> ConfigDict:
    """Returns the config as a run records it: complete, with absolute paths and no unused key."""
    config = load_config(config) if isinstance(config, str | Path) else resolve(config)
    source = config.data.source if data is None else name_of_source(data)
    if source == FROM_PYTHON and config.task == "translation":
        raise InputError("For translation, data= is the path of a folder of parallel text.")
    values = flatten(config) | {"data.source": absolute_source(source)}
    if values.get("data.unlabelled"):
        values["data.unlabelled"] = absolute_source(config.data.unlabelled, "data.unlabelled")
    for key, file_and_name in own_references(config).items():
        file, _, name = file_and_name.rpartition(":")
        values[key] = f"{Path(file).expanduser().absolute()}:{name}"
    if module is not None and config.task != "translation" and not config.init_from:
        if isinstance(module, models.ViT):
            require_layer_defaults_used(module)
        # The config's model is not built. Its `init` keys still apply, if the layers are ours.
        has_our_layers = isinstance(module, models.ViT | models.ResNet)
        unused = ("model.", "stem.") if has_our_layers else ARCHITECTURE
        if ignored := changed(config, *unused):
            say(f"Note: with module=, the config's {', '.join(ignored)} are not used or recorded.")
        values = {key: value for key, value in values.items() if not key.startswith(unused)}
    return nest(values)


def own_references(config: ConfigDict) -> dict[str, str]:
    """Returns the keys whose value is a `FILE.py:Name`, with those values."""
    values = flatten(config)
    keys = ("task", "model.name", "runtime.writer", *FUNCTIONS, *PARTS)
    return {key: values[key] for key in keys if own_code.is_reference(values.get(key))}


def total_steps(config: ConfigDict, steps_per_epoch: int) -> int:
    return config.train.steps or config.train.epochs * steps_per_epoch


def task_class(config: ConfigDict) -> Any:
    """Returns the class of an image task."""
    return IMAGE_TASKS.get(config.task) or own_code.find(config.task)


def build_task(config: ConfigDict) -> Task:
    if config.task == "translation":
        from vit_jax.tasks.translation import Translation

        return Translation(label_smoothing=config.train.label_smoothing)
    cls = task_class(config)
    if own_code.is_reference(config.task):
        from vit_jax.config.signatures import require_task_methods

        require_task_methods(cls, config.task)
    settings = config.loss.to_dict() if "loss" in config else {}
    if hasattr(cls, "label_smoothing"):
        settings["label_smoothing"] = config.train.label_smoothing
    elif config.train.label_smoothing:
        say("Note: this task has no use for the config's train.label_smoothing.")
    if config.data.balance_classes and not cls.categorical:
        raise InputError("data.balance_classes needs a task whose labels are classes.")
    if cls.labels != "optional" and config.data.unlabelled:
        raise InputError("data.unlabelled is for --config=semi_supervised, simclr or mae.")
    mixing = ("augment.mixup", "augment.cutmix", "data.balance", "transfer.method")
    if cls.labels == "optional" and (unfit := changed(config, *mixing)):
        raise InputError(f"{', '.join(unfit)} needs a label for every image. Leave it out.")
    if cls.labels == "masks":
        from vit_jax.data.masks import read_legend

        keys = ("augment.mixup", "augment.cutmix", "train.image_sizes", "data.crop_", "data.resize")
        if unfit := [key for key in changed(config, *keys) if key != "data.resize=squash"]:
            raise InputError(f"{', '.join(unfit)} does not work with masks. Leave it out.")
        legend = read_legend(Path(config.data.source)) if is_loose(config.data.source) else []
        settings |= {"legend": legend, "ignore_index": config.data.ignore_index}
    elif unused := changed(config, "data.ignore_index"):
        raise InputError(f"{unused[0]} is for --config=segmentation.")
    return cls(**settings)


def build_runtime(config: ConfigDict) -> Runtime:
    """Reads the `runtime` keys. A user's own model has no `model.skip_unread`, and gets True."""
    skip_unread = flatten(config).get("model.skip_unread", config.task != "translation")
    return typed(Runtime, config.runtime, skip_unread=skip_unread)


def inference_runtime(config: ConfigDict, batch_size: int = 0) -> Runtime:
    """Returns a stored run's choice of kernels, but not its devices, which may be gone."""
    trained = build_runtime(config)
    return Runtime(
        fast_layers=trained.fast_layers, skip_unread=trained.skip_unread, batch_size=batch_size
    )


def changed_model(config: ConfigDict, start: Any) -> nn.Module:
    """Returns a pretrained model's architecture, with each `model` key that the config sets."""
    from vit_jax.config import changed_model

    return changed_model.changed_model(config, start)
