"""What follows from a config: the values that a run records, its length, and its options."""

from pathlib import Path
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import models, own_code, registry
from vit_jax.config import load_config, resolve, typed
from vit_jax.config.architecture import require_layer_defaults_used
from vit_jax.config.keys import ARCHITECTURE, changed, flatten, nest
from vit_jax.config.own_keys import FUNCTIONS, PARTS
from vit_jax.data.sources import absolute_source, name_of_source
from vit_jax.messages import say
from vit_jax.runtime.placement import Runtime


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
        if isinstance(module, models.ViT):
            require_layer_defaults_used(module)
        # The config's model is not built. Its `init` keys still apply, if the layers are ours.
        has_our_layers = isinstance(module, models.ViT | models.ResNet)
        unused = ("model.", "stem.") if has_our_layers else ARCHITECTURE
        if ignored := changed(config, *unused):
            say(f"Note: with module=, the config's {', '.join(ignored)} are not used or recorded.")
        values = {key: value for key, value in values.items() if not key.startswith(unused)}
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


def inference_runtime(config: ConfigDict, batch_size: int = 0) -> Runtime:
    """Returns a stored run's choice of kernels, but not its devices, which may be gone."""
    trained = build_runtime(config)
    return Runtime(
        fast_layers=trained.fast_layers, skip_unread=trained.skip_unread, batch_size=batch_size
    )
