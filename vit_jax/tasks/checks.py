"""Checks of a task, so that a mistake in it or in a label stops a run before the run starts."""

import inspect

import numpy as np

from vit_jax import own_code
from vit_jax.messages import InputError, listed
from vit_jax.tasks.task import Task

LABELS_AT_ONCE = 1024


def check_methods(cls: type[Task], name: str) -> None:
    """Refuses a user's task that lacks a method, or whose methods take other arguments."""
    if inspect.isabstract(cls):
        raise InputError(f"task={name} must define {', '.join(sorted(cls.__abstractmethods__))}.")
    for method, function in vars(Task).items():
        if method.startswith("_") or not inspect.isfunction(function):
            continue
        wanted = list(inspect.signature(function).parameters)
        try:
            inspect.signature(getattr(cls(), method)).bind(*wanted[1:])
        except TypeError as error:
            raise InputError(f"{name} needs {method}({', '.join(wanted)}): {error}.") from None


def check_targets(task: Task, labels: list[str]) -> None:
    """Refuses a task that has not named its outputs, or that gives a label no finite target."""
    name = type(task).__name__
    if not isinstance(getattr(task, "names", None), list | tuple):
        raise InputError(f"{name}.study must set self.names, a list with a name for each output.")
    task.names = [str(output) for output in task.names]
    for start in range(0, len(labels), LABELS_AT_ONCE):
        some = labels[start : start + LABELS_AT_ONCE]
        with own_code.blamed():
            targets = np.asarray(task.targets(some))
        if targets.shape[:1] != (len(some),) or targets.dtype.kind not in "biuf":
            raise InputError(f"{name}.targets must give numbers, with a row for each label.")
        is_finite = np.isfinite(targets).reshape(len(some), -1).all(axis=1)
        if bad := [label for label, good in zip(some, is_finite, strict=True) if not good]:
            raise InputError(f"{name}.targets is not finite for the labels:{listed(bad)}")
