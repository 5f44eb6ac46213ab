"""What objectives without labels share: the model has no head, and gives its features."""

import numpy as np

from vit_jax.tasks.task import Task


class Pretraining(Task):
    """Labels, where there are any, only score the features (`inference/neighbours.py`)."""

    main_score, maximize, labels = "knn_accuracy", True, "optional"

    def study(self, labels: list[str]) -> None:
        self.names = []

    def targets(self, labels: list[str]) -> np.ndarray:
        return np.zeros((len(labels), 0), np.float32)
