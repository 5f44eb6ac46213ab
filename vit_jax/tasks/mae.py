"""The import path of `Mae` that the lessons use. The task is in `pretraining/mae.py`."""

from vit_jax import registry

Mae = registry.find(registry.TASKS["mae"])
