"""Several labels for a picture, as in `cat;indoor`. Each tag has a sigmoid of its own."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.messages import InputError
from vit_jax.tasks.classification import Classification


class MultiLabel(Classification):
    main_score, categorical = "mean_average_precision", False

    def study(self, labels: list[str]) -> None:
        self.names = sorted({tag for label in labels for tag in _tags(label)})

    def targets(self, labels: list[str]) -> np.ndarray:
        tags = list(map(_tags, labels))
        if unknown := set().union(*tags) - set(self.names):
            raise InputError(f"The model does not know the tags {', '.join(sorted(unknown))}.")
        return np.array([[name in each for name in self.names] for each in tags], np.float32)

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        return {"loss": (jax.nn.softplus(outputs) - targets * outputs).mean(axis=-1)}

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """The mean is over the tags that some picture has."""
        from sklearn.metrics import average_precision_score

        present = np.flatnonzero(targets.any(axis=0))
        precisions = [average_precision_score(targets[:, n], outputs[:, n]) for n in present]
        loss = (np.logaddexp(0, outputs) - targets * outputs).mean()
        return {"mean_average_precision": float(np.mean(precisions)), "loss": float(loss)}

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        return {}

    def finish(self, outputs: Any) -> Any:
        return jax.nn.sigmoid(outputs)


def _tags(label: str) -> set[str]:
    return {tag.strip() for tag in label.split(";")} - {""}
