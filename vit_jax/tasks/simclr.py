"""The import path of `Simclr` that the lessons use. The task is in `pretraining/simclr.py`."""

from vit_jax import registry

Simclr = registry.find(registry.TASKS["simclr"])
