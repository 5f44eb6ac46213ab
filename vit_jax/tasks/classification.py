"""Classification: one class for each image, learned by cross-entropy, with its metrics."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.tasks.task import Task

MISTAKES_KEPT = 24


class Classification(Task):
    main_score, maximize, categorical, finished = "accuracy", True, True, "probabilities"
    label_smoothing: float = 0.0  # The fraction of each target that is spread over all the classes.

    def study(self, labels: list[str]) -> None:
        """Does nothing, since a categorical task's `names` are the data's classes already."""

    def targets(self, labels: list[str]) -> np.ndarray:
        """Gives one-hot rows, so that Mixup can blend two of them."""
        targets = np.zeros((len(labels), len(self.names)), np.float32)
        numbers = _numbers(tuple(self.names))
        targets[np.arange(len(labels)), [numbers[label] for label in labels]] = 1
        return targets

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        smoothing = self.label_smoothing
        smoothed = (1 - smoothing) * targets + smoothing / targets.shape[-1]
        return {
            "loss": -(smoothed * jax.nn.log_softmax(outputs)).sum(axis=-1),
            # For a mixed image, the class with the larger weight is the right one.
            "accuracy": (outputs.argmax(-1) == targets.argmax(-1)).astype(jnp.float32),
        }

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Scores held-out data by plain cross-entropy, whatever `loss` is, so that runs compare."""
        from scipy import special  # It is slow to import, and `predict` has no need of it.

        labels = targets.argmax(-1)
        losses = -special.log_softmax(outputs, axis=-1)[np.arange(len(labels)), labels]
        right = outputs.argmax(-1) == labels
        return {"accuracy": float(right.mean()), "loss": float(losses.mean(dtype=float))}

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        return where_it_fails(outputs, targets.argmax(-1), self.names, paths, top_k)

    def mistakes(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str]
    ) -> list[dict[str, Any]]:
        """Lists every mistake, with the most confident first."""
        from scipy import special

        probabilities, labels = special.softmax(outputs.astype(float), axis=-1), targets.argmax(-1)
        wrong = np.flatnonzero(probabilities.argmax(-1) != labels)
        surest = wrong[np.argsort(-probabilities[wrong].max(-1), kind="stable")]
        return [_mistake(paths[row], labels[row], probabilities[row], self.names) for row in surest]

    def finish(self, outputs: Any) -> Any:
        return jax.nn.softmax(outputs)

    def predictions(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        probabilities = np.asarray(self.finish(outputs))
        best = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
        return [
            {"labels": [self.names[c] for c in classes], "probabilities": row[classes].tolist()}
            for row, classes in zip(probabilities, best, strict=True)
        ]


@functools.lru_cache(maxsize=4)
def _numbers(names: tuple[str, ...]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def where_it_fails(
    logits: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    names: Sequence[str],
    top_k: int = 5,
) -> dict[str, Any]:
    """Gives per-class scores, the confusion matrix, the worst mistakes and the calibration."""
    from scipy import special
    from sklearn import metrics

    rows, classes = np.arange(len(labels)), len(class_names)
    guesses, probabilities = logits.argmax(axis=1), special.softmax(logits, axis=-1)
    # Only classes that occur, so that an ImageNet model on ten classes gives a small matrix.
    present = np.union1d(labels, guesses)
    with warnings.catch_warnings(action="ignore"):  # It warns of a split with one class.
        confusion = metrics.confusion_matrix(labels, guesses, labels=present)
        columns = metrics.precision_recall_fscore_support(
            labels, guesses, labels=present, zero_division=0
        )
    per_class = {
        class_names[c]: {"precision": precision, "recall": recall, "f1": f1, "examples": int(count)}
        for c, precision, recall, f1, count in zip(
            present, *(x.tolist() for x in columns), strict=True
        )
    }
    wrong = rows[labels != guesses]
    worst = wrong[np.argsort(probabilities[wrong, labels[wrong]], kind="stable")[:MISTAKES_KEPT]]
    top_k = min(top_k, classes)
    best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    return {
        "top_k": top_k,
        "top_k_accuracy": float((best == labels[:, None]).any(axis=1).mean()),
        "per_class": per_class,
        "confusion": confusion.tolist(),  # [true, guessed], in the order of `per_class`.
        "worst_mistakes": [
            _mistake(names[row], labels[row], probabilities[row], class_names)
            for row in worst.tolist()
        ],
        "accuracy_interval": accuracy_interval(float(np.mean(labels == guesses)), len(labels)),
    } | calibration(probabilities.max(axis=1), labels == guesses)


def _mistake(
    path: str, label: int, probabilities: np.ndarray, names: Sequence[str]
) -> dict[str, Any]:
    guess = {
        "predicted": names[int(probabilities.argmax())],
        "probability": float(probabilities.max()),
    }
    return {"path": path, "label": names[label]} | guess


# How far a classifier's score, and its own confidence, can be believed.


BINS = 15  # As in Guo et al. 2017, arXiv:1706.04599.


def accuracy_interval(accuracy: float, count: float) -> list[float]:
    """Gives Wilson's 95% interval for so many independent examples. It ignores other seeds."""
    z = 1.959964
    half = z * (accuracy * (1 - accuracy) / count + z**2 / 4 / count**2) ** 0.5
    ends = ((accuracy + z**2 / 2 / count + x) / (1 + z**2 / count) for x in (-half, half))
    return [min(max(end, 0.0), 1.0) for end in ends]


def calibration(confidence: np.ndarray, right: np.ndarray) -> dict[str, Any]:
    """Gives the expected calibration error: of answers given at 80%, 80% should be right."""
    bins = np.ceil(np.nan_to_num(confidence) * BINS)
    rows = [
        {
            "confidence": float(confidence[among].mean()),
            "accuracy": float(right[among].mean()),
            "examples": int(among.sum()),
        }
        for among in (bins == number for number in np.unique(bins))
    ]
    gaps = sum(row["examples"] * abs(row["confidence"] - row["accuracy"]) for row in rows)
    return {"calibration_error": gaps / len(right), "reliability": rows}
