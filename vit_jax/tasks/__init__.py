"""What there is to learn, with one objective in each file. Subclass `Task` for one of your own."""

from typing import Any

from vit_jax import registry
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.task import Task

__all__ = ["Classification", "Task"]


def __getattr__(name: str) -> Any:
    """Imports a feature's task to subclass, when it is first asked for."""
    if name in registry.BASE_TASKS:
        return registry.find(registry.BASE_TASKS[name])
    raise AttributeError(f"module 'vit_jax.tasks' has no attribute {name!r}")
