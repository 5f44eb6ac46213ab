"""The config as a run records it: complete, with whole paths, and with no key that is ignored."""

from pathlib import Path

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.building.combinations import changed
from vit_jax.config import load_config, resolve
from vit_jax.config.defaults import flatten, nest
from vit_jax.config.own_keys import ARCHITECTURE, PARTS
from vit_jax.data.images.sources import absolute_source
from vit_jax.messages import say
from vit_jax.models import ResNet, ViT


def settled(config: ConfigDict | str | Path, module: nn.Module | None) -> ConfigDict:
    config = load_config(config) if isinstance(config, str | Path) else resolve(config)
    values = flatten(config) | {"data.source": absolute_source(config.data.source)}
    if values.get("data.unlabelled"):
        values["data.unlabelled"] = absolute_source(config.data.unlabelled, "data.unlabelled")
    for key, reference in own_references(config).items():
        file, _, name = reference.rpartition(":")
        values[key] = f"{Path(file).expanduser().absolute()}:{name}"
    if module is not None and config.task != "translation" and not config.init_from:
        # The `init` keys know our layers, and the others describe a model that is not built.
        unused = ("model.", "stem.") if isinstance(module, ViT | ResNet) else ARCHITECTURE
        if ignored := changed(config, *unused):
            say(f"Note: with module=, the config's {', '.join(ignored)} are not used or recorded.")
        values = {key: value for key, value in values.items() if not key.startswith(unused)}
    return nest(values)


def own_references(config: ConfigDict) -> dict[str, str]:
    values, keys = flatten(config), ("task", "optimizer.name", "model.name", *PARTS)
    return {key: values[key] for key in keys if own_code.is_reference(values.get(key))}
