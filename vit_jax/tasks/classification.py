"""Classification: one class for each image, learned by cross-entropy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.tasks.task import Task


class Classification(Task):
    """The model gives a logit for each class, and the softmax turns those into probabilities."""

    main_score = "accuracy"  # Runs are compared by this score,
    maximize = True  # and more of it is better.
    categorical = True  # The labels are classes, so `names` lists the data's classes.
    finished = "probabilities"  # What `finish` returns.
    label_smoothing: float = 0.0  # The fraction of each target that is spread over all the classes.

    def study(self, labels: list[str]) -> None:
        """Other tasks learn their outputs from the labels here. The classes are known already."""

    def targets(self, labels: list[str]) -> np.ndarray:
        """Returns a one-hot row for each label: 1 for its class, and 0 for the others."""
        numbers = {name: number for number, name in enumerate(self.names)}
        targets = np.zeros((len(labels), len(self.names)), np.float32)
        targets[np.arange(len(labels)), [numbers[label] for label in labels]] = 1
        return targets

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns each image's cross-entropy, and whether its largest logit is the right one."""
        classes = targets.shape[-1]
        smoothed = (1 - self.label_smoothing) * targets + self.label_smoothing / classes
        cross_entropy = -(smoothed * jax.nn.log_softmax(outputs)).sum(axis=-1)  # [batch]
        is_right = outputs.argmax(axis=-1) == targets.argmax(axis=-1)
        return {"loss": cross_entropy, "accuracy": is_right.astype(jnp.float32)}

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Scores held-out data by plain cross-entropy, whatever `loss` is, so that runs compare."""
        from scipy import special  # SciPy is slow to import, and `predict` has no need of it.

        labels = targets.argmax(axis=-1)
        losses = -special.log_softmax(outputs, axis=-1)[np.arange(len(labels)), labels]
        is_right = outputs.argmax(axis=-1) == labels
        scores = {"accuracy": float(is_right.mean()), "loss": float(losses.mean(dtype=float))}
        # In the balanced accuracy, a rare class counts as much as a common one.
        recalls = [is_right[labels == label].mean() for label in np.unique(labels)]
        scores["balanced_accuracy"] = float(np.mean(recalls))
        if outputs.shape[-1] == 2:
            from vit_jax.tasks.two_classes import auroc

            scores["auroc"] = auroc(outputs, labels)
        return scores

    def finish(self, outputs: Any) -> Any:
        return jax.nn.softmax(outputs)

    def predictions(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        """Returns each image's most probable classes, with the best first."""
        probabilities = np.asarray(self.finish(outputs))
        best = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
        return [
            {"labels": [self.names[c] for c in classes], "probabilities": row[classes].tolist()}
            for row, classes in zip(probabilities, best, strict=True)
        ]

    # The commands `evaluate` and `report` show where a trained model fails. Training does not.

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        from vit_jax.tasks.mistakes import where_it_fails

        return where_it_fails(outputs, targets.argmax(axis=-1), self.names, paths, top_k)

    def mistakes(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str]
    ) -> list[dict[str, Any]]:
        from vit_jax.tasks.mistakes import every_mistake

        return every_mistake(outputs, targets.argmax(axis=-1), self.names, paths)
