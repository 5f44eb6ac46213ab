"""Refuses combinations of config keys that are each valid, but that cannot work together."""

from collections.abc import Iterator

from ml_collections import ConfigDict

from vit_jax import registry
from vit_jax.config.keys import changed, features_of, uses_keys_of
from vit_jax.messages import InputError
from vit_jax.models import PRESETS


def check_combinations(config: ConfigDict, *, own_module: bool) -> None:
    problems = list(_common_problems(config))
    is_for_images = config.task not in registry.OTHER_FEATURES
    if is_for_images:
        problems += _image_problems(config, own_module)
    for feature in features_of(config.task):
        if not is_for_images or uses_keys_of(config, feature):
            problems += registry.module(f"{feature}.config").problems(config, own_module)
    if problems:
        raise InputError("\n".join(problems))


def scratch_image_size(config: ConfigDict) -> tuple[int, int]:
    return config.data.image_size or (32, 32)


def model_dimensions(config: ConfigDict) -> dict[str, int]:
    return {name: config.model[name] or size for name, size in PRESETS[config.model.size].items()}


def _common_problems(config: ConfigDict) -> Iterator[str]:
    if config.train.accumulate > config.train.batch_size:
        yield f"train.accumulate={config.train.accumulate} must be at most train.batch_size."
    if config.train.patience and not config.train.eval_every_epochs:
        yield f"train.patience={config.train.patience} needs train.eval_every_epochs=1 or more."
    of_hosts = changed(config, "runtime.num_processes", "runtime.process_id", "runtime.listen_on")
    if of_hosts and not config.runtime.coordinator:
        yield f"{', '.join(of_hosts)} needs runtime.coordinator=HOST:PORT, of the first host."


def _image_problems(config: ConfigDict, own_module: bool) -> Iterator[str]:
    if changed(config, "augment.", "data.crop_fraction"):
        yield from registry.module("config.image_checks").image_problems(config)
    # A model of the user's own checks itself, and a pretrained one is checked once it is loaded.
    if not (own_module or config.init_from) and "size" in config.model and not _is_preset(config):
        yield from registry.module("config.architecture_checks").architecture_problems(config)


def _is_preset(config: ConfigDict) -> bool:
    """Says whether the model is one of `PRESETS` as it stands, on images that its patches fit."""
    keys = changed(config, "model.", "stem.", "init.convolutions")
    if any(not key.startswith("model.size=") for key in keys):
        return False
    patch_size = PRESETS[config.model.size]["patch_size"]
    return all(side % patch_size == 0 for side in scratch_image_size(config))
