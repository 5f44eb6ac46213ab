"""Configs: their keys and defaults, how they are read, and what makes one valid."""

from vit_jax.config.checks import resolve
from vit_jax.config.defaults import default_config, stored_config, typed
from vit_jax.config.files import load_config, packaged_configs

__all__ = ["default_config", "load_config", "packaged_configs", "resolve", "stored_config", "typed"]
