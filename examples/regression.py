"""Regression: the label is a number, such as an age or a price. Here it is a digit's value.

python main.py --config=quickstart --workdir=/tmp/regression \\
  --config.task=examples/regression.py:Regression
python main.py predict /tmp/regression seven.png --code=examples/regression.py
"""

import numpy as np
import optax
from jax import Array

from vit_jax.tasks import Task


class Regression(Task):
    main_score = "mean_error"
    delta: float = 1.0  # A config key, loss.delta: errors past this many deviations count less.

    def study(self, labels: list[str]) -> None:
        """Measures the labels, to scale them to unit size. These attributes are stored."""
        values = np.array([float(label) for label in labels])
        self.names = ["value"]
        self.mean = values.mean()
        self.std = values.std()

    def targets(self, labels: list[str]) -> np.ndarray:
        return np.array([[(float(label) - self.mean) / self.std] for label in labels], np.float32)

    def loss(self, outputs: Array, targets: Array) -> dict[str, Array]:
        """Returns a value for each image. Every entry is logged, and drawn in the curves."""
        return {
            "loss": optax.huber_loss(outputs, targets, delta=self.delta)[:, 0],
            "mean_error": abs(outputs - targets)[:, 0] * self.std,
        }

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        explained = 1 - np.mean((outputs - targets) ** 2) / np.var(targets)
        return super().scores(outputs, targets) | {"r2": explained}

    def finish(self, outputs: Array) -> Array:
        """Converts the outputs back to the labels' units, for `predict` and for exports."""
        return outputs * self.std + self.mean
