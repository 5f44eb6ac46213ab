"""A task's scores on a split, for training and for the `evaluate` command alike."""

import json
import math
from typing import Any

import numpy as np

from vit_jax import own_code
from vit_jax.messages import InputError
from vit_jax.tasks import Task


def score(task: Task, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """A score that is not defined on this split, and so not finite, is left out. The loss stays."""
    with own_code.blamed():
        found = task.scores(outputs, targets)
    try:
        scores = {str(name): float(value) for name, value in found.items()}
    except (TypeError, AttributeError, ValueError):
        raise InputError(f"{type(task).__name__}.scores must return a dict of numbers.") from None
    kept = {name: x for name, x in scores.items() if math.isfinite(x) or name == "loss"}
    return kept | {"examples": len(targets)}


def as_plain(tree: Any) -> Any:
    """With lists and Python's numbers in place of arrays, as JSON takes them."""
    return json.loads(json.dumps(tree, default=lambda array: array.tolist()))
