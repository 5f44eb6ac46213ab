"""Completes and checks the config of a run that builds on another model."""

import re
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.keys import changed, flatten, keys_of, nest
from vit_jax.files import local_path
from vit_jax.workdir.exported import model_folder
from vit_jax.workdir.metadata import METADATA_FILE, Metadata

# A probe computes each image's features once, so nothing may change them from step to step.
_NOT_FOR_A_PROBE = (
    "teacher",
    "transfer.layer_decay",
    "transfer.freeze",
    "transfer.lora_rank",
    "train.tflop",
    "train.image_sizes",
    "model.drop",
    "augment.crop_area",
    "augment.colour",
    "augment.grey",
    "augment.rand",
    "augment.erase",
    "augment.mix",
    "augment.cut",
    "augment.function",
)

SOLVED_TASKS = ("classification", "multi_label", "regression", "values")
# The solver has no use for any of these keys.
TRAINING_KEYS = ("train.", "optimizer.")
# The recipes of probes set these, for a task whose own loss has to be minimised by the loop.
HEAD_TRAINING = {
    "train.epochs": 50,
    "train.eval_every_epochs": 10,
    "train.checkpoint_every": 100_000,  # The features are cached, and the rest takes seconds.
    "optimizer.learning_rate": 1e-3,
}


def completed(values: dict[str, Any]) -> dict[str, Any]:
    """Fills `data.image_size` and `data.resize` in, where a recipe leaves them to the start.

    An imported checkpoint gets the recipe's `transfer` keys. A model that was trained here keeps
    its own size and resizing.
    """
    size = values["transfer.image_size"]
    resize = values["transfer.resize"]
    start = _trained_here(values["init_from"])
    if start and size:
        size = tuple(start["size"])
    if start and resize != "auto":
        # Naming a way to resize would also undo the start's `crop_fraction`, which "auto" keeps.
        resize = start["resize"] if start["crop_fraction"] == 1 else "auto"
    changes = {
        "data.image_size": values["data.image_size"] or size,
        "data.resize": resize if values["data.resize"] == "auto" else values["data.resize"],
        "transfer.resize": "auto",
    }
    if start or changes["data.image_size"] != size:
        changes["transfer.image_size"] = ()  # If it stays, it marks the size as the recipe's.
    if start:
        changes["transfer.probe_size"] = ()
    return values | changes


def probe_config(config: ConfigDict) -> ConfigDict:
    """Returns the config of the probe beside a fine-tuning run: the same data, and no training."""
    keys = keys_of(config.task)
    of_training = (*TRAINING_KEYS, *_NOT_FOR_A_PROBE, "augment.", "transfer.choose", "transfer.new")
    values = {
        name: keys[name].default if name in keys and name.startswith(of_training) else value
        for name, value in flatten(config).items()
    }
    return nest(
        values
        | {
            "transfer.method": "linear_probe",
            "transfer.probe_size": (),
            "data.image_size": config.transfer.probe_size or config.data.image_size,
            "augment.crop_padding": 0,
            "augment.flip": "none",
            "runtime.tensorboard": False,
        }
    )


def _trained_here(model: str) -> dict[str, Any] | None:
    """Returns the preprocessing of an image model that one of our runs has trained."""
    if not model or model.startswith("hf:"):
        return None
    folder = model_folder(local_path(model, "init_from"))
    if not (folder / METADATA_FILE).is_file():
        return None
    metadata = Metadata.read(folder)
    return metadata.preprocessing if metadata.config and "size" in metadata.preprocessing else None


def architecture_changes(config: ConfigDict) -> list[str]:
    """Lists the keys by which a model differs from init_from, but those that fit any weights."""
    fits_any = r"model\.((dropout|drop_path|skip_unread|window|global_every)=|pool=(?!attention))"
    return [key for key in changed(config, "model.", "stem.") if not re.match(fits_any, key)]


def problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    if not config.teacher and (unused := changed(config, "distill.", "model.distill_token")):
        yield f"{', '.join(unused)} needs a teacher. Give one with --config.teacher=MODEL."
    if config.teacher and config.task != "classification":
        yield "A teacher is for task=classification. Leave it out."
    if not config.init_from:
        if unused := changed(config, "transfer."):
            yield f"{', '.join(unused)} needs a model to start from. Give --config.init_from=MODEL."
        return

    if own_module:
        yield "To load init_from into a module of your own, name it with model.name=FILE.py:Name."
    if fixed := changed(config, "init."):
        yield (
            f"init_from sets the first weights. Leave out {', '.join(fixed)}. If the config file "
            "sets them, use --config=finetune."
        )
    is_probe = config.transfer.method == "linear_probe"
    if not is_probe and config.transfer.precision == "int8":
        yield "transfer.precision=int8 is for a linear probe. To fine-tune, set train.precision."
    of_recipes = {f"{name}={value}" for name, value in HEAD_TRAINING.items()}
    idle = [key for key in changed(config, *TRAINING_KEYS) if key not in of_recipes]
    if is_probe and config.task in SOLVED_TASKS and idle:
        yield (
            f"{', '.join(idle)} would have no effect. A probe's head is solved by a formula, with "
            "no training steps, and chooses its own penalty. Leave that out."
        )
    unused = changed(config, *_NOT_FOR_A_PROBE)
    is_augmented = config.augment.crop_padding or config.augment.flip != "none"
    if is_probe and (unused or is_augmented):
        yield (
            "A linear probe computes each image's features once, with a frozen model. Set "
            "augment.crop_padding=0 and augment.flip=none"
            + "".join(f", and leave out {key}" for key in unused)
            + "."
        )
