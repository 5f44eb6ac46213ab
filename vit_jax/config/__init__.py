"""Configs: their keys and defaults, how they are read, and what makes one valid."""

from vit_jax.config.keys import default_config, typed
from vit_jax.config.loading import load_config, packaged_configs, resolve

__all__ = ["default_config", "load_config", "packaged_configs", "resolve", "typed"]
