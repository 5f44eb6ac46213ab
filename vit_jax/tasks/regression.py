"""Regression: the label is a number, such as an age, or several numbers, as in `1.5;2`."""

from typing import Any, ClassVar

import jax
import numpy as np

from vit_jax.messages import InputError, listed
from vit_jax.tasks.task import Task


class Values(Task):
    """The outputs are the numbers themselves, as an imported regression model gives them."""

    def study(self, labels: list[str]) -> None:
        self.names = [f"value_{n}" for n in range(len(labels[0].split(";")))]

    def targets(self, labels: list[str]) -> np.ndarray:
        rows = [_numbers(label) for label in labels]
        if bad := [x for x, row in zip(labels, rows, strict=True) if len(row) != len(self.names)]:
            raise InputError(
                f"Each label must be {len(self.names)} number(s), with a point for decimals and no "
                f"unit. These labels are not:{listed(bad, 5)}"
            )
        return np.array(rows, np.float64).reshape(len(labels), len(self.names))

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        return {"loss": ((outputs - targets) ** 2).mean(axis=-1)}


class Regression(Values):
    """The model learns standardised values, and `finish` puts them back in the labels' units."""

    main_score = "mean_error"
    delta: float = 1.0  # Errors past this many standard deviations count less (the Huber loss).
    limits: ClassVar = {"delta": (1e-6, 1e6)}

    def study(self, labels: list[str]) -> None:
        super().study(labels)
        values = super().targets(labels)
        self.names = ["value"] if len(self.names) == 1 else self.names
        self.mean = values.mean(axis=0)[None]
        self.std = values.std(axis=0)[None]
        if not self.std.all():
            raise InputError(
                "Every training image has the same value, so there is nothing to learn."
            )

    def targets(self, labels: list[str]) -> np.ndarray:
        return ((super().targets(labels) - self.mean) / self.std).astype(np.float32)

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        errors = abs(outputs - targets)
        near = errors.clip(max=self.delta)
        return {
            "loss": (near * (errors - near / 2)).mean(axis=-1),
            "mean_error": (errors * np.float32(self.std)).mean(axis=-1),
        }

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        with np.errstate(divide="ignore", invalid="ignore"):  # One image has no variance.
            unexplained = np.mean((outputs - targets) ** 2, axis=0) / np.var(targets, axis=0)
        return super().scores(outputs, targets) | {"r2": float(1 - unexplained.mean())}

    def finish(self, outputs: Any) -> Any:
        return outputs * np.float32(self.std) + np.float32(self.mean)


def _numbers(label: str) -> list[float]:
    try:
        numbers = [float(part) for part in label.split(";")]
    except ValueError:
        return []
    return numbers if np.isfinite(numbers).all() else []
