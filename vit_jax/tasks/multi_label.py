"""Several labels for an image, as in `cat;indoor`. Each tag has a sigmoid of its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.messages import InputError, listed, say_once
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.mistakes import MISTAKES_KEPT

THRESHOLD = 0.5  # The probability from which an image is said to have a tag.


class MultiLabel(Classification):
    main_score = "mean_average_precision"
    categorical = False
    labels = "tags"

    def study(self, labels: list[str]) -> None:
        self.names = sorted({tag for label in labels for tag in _tags(label)})
        if not self.names:
            raise InputError("No training image has a tag. Write them as cat;indoor.")

    def targets(self, labels: list[str]) -> np.ndarray:
        tags = list(map(_tags, labels))
        return np.array([[name in each for name in self.names] for each in tags], np.float32)

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        smoothed = targets + self.label_smoothing * (0.5 - targets)
        return {"loss": (jax.nn.softplus(outputs) - smoothed * outputs).mean(axis=-1)}

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Returns the loss, and the mean average precision over the tags that some image has."""
        precisions = _average_precisions(outputs, targets)[targets.any(axis=0)]
        loss = (np.logaddexp(0, outputs) - targets * outputs).mean()
        mean = precisions.mean() if len(precisions) else 0.0
        return {"mean_average_precision": float(mean), "loss": float(loss)}

    def score_split(self, outputs: Iterable[np.ndarray], split: Any) -> dict[str, float]:
        """A held-out tag that no training image has is never found, so its precision is 0."""
        scores = super().score_split(outputs, split)
        present = {tag for row in range(len(split)) for tag in _tags(split.label(row))}
        unknown = present - set(self.names)
        if unknown and "mean_average_precision" in scores:
            say_once(f"No training image has these tags, which score 0:{listed(sorted(unknown))}")
            scores["mean_average_precision"] *= 1 - len(unknown) / len(present)
        return scores

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        from sklearn.metrics import precision_recall_fscore_support

        predicted = np.asarray(self.finish(outputs)) >= THRESHOLD
        per_tag = {}
        for tag, average_precision in enumerate(_average_precisions(outputs, targets)):
            precision, recall, f1, _ = precision_recall_fscore_support(
                targets[:, tag] > 0, predicted[:, tag], average="binary", zero_division=0
            )
            per_tag[self.names[tag]] = {
                "precision": precision,
                "recall": recall,
                "f1": f1,
                "average_precision": average_precision,
                "examples": int(targets[:, tag].sum()),
            }
        worst = self.mistakes(outputs, targets, paths)[:MISTAKES_KEPT]
        return {"per_class": per_tag, "worst_mistakes": worst}

    def mistakes(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str]
    ) -> list[dict[str, Any]]:
        """Lists the images with a wrong tag, by the probability of their most confident error."""
        probabilities = np.asarray(self.finish(outputs))
        names = np.array(self.names)
        predicted = probabilities >= THRESHOLD
        confidence = np.abs(probabilities - targets).max(axis=-1)
        return [
            {
                "path": paths[row],
                "label": ";".join(names[targets[row] > 0]),
                "predicted": ";".join(names[predicted[row]]),
                "probability": float(confidence[row]),
            }
            for row in np.argsort(-confidence, kind="stable")
            if (predicted[row] != (targets[row] > 0)).any()
        ]

    def thresholds(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns each tag's threshold with the best F1, as a logit.

        Subtracting it from the head's bias moves that threshold to a probability of 50%.
        """
        from sklearn.metrics import precision_recall_curve

        found = np.zeros(len(self.names), np.float32)
        for tag in np.flatnonzero((targets.sum(axis=0) > 1) & (targets == 0).any(axis=0)):
            precision, recall, cuts = precision_recall_curve(targets[:, tag], outputs[:, tag])
            best = (precision * recall / (precision + recall + 1e-12))[:-1].argmax()
            found[tag] = cuts[max(best - 1, 0) : best + 1].mean() - 1e-6
        return found

    def finish(self, outputs: Any) -> Any:
        return jax.nn.sigmoid(outputs)


def _average_precisions(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    from sklearn.metrics import average_precision_score

    pairs = zip(targets.T, np.nan_to_num(outputs).T, strict=True)
    return np.array([average_precision_score(y, x) if y.any() else 0.0 for y, x in pairs])


def _tags(label: str) -> set[str]:
    return {tag.strip() for tag in label.split(";")} - {""}
