"""Scores from logits, for training and for the `evaluate` command alike."""

from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import numpy as np
from clu import metrics

MISTAKES_KEPT = 24


@flax.struct.dataclass
class _Totals(metrics.Collection):
    accuracy: metrics.Accuracy
    loss: metrics.Average.from_output("loss")  # type: ignore[valid-type]


@jax.jit
def _totals(logits: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    loss = -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]
    return _Totals.single_from_model_output(logits=logits, labels=labels, loss=loss).compute()


def summary(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    totals = {name: float(value) for name, value in _totals(logits, labels).items()}
    # Accuracy is a count over a count: undo float32's rounding, so that 7168 of 10000 is 0.7168.
    right = round(totals["accuracy"] * len(labels))
    return totals | {"accuracy": right / len(labels), "examples": len(labels)}


def softmax(logits: np.ndarray) -> np.ndarray:
    exps = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exps / exps.sum(axis=-1, keepdims=True)


def full_report(
    logits: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    names: Sequence[str],
    top_k: int = 5,
) -> dict[str, Any]:
    """`summary`, and where the model fails. A score with nothing to divide by is 0."""
    rows, classes = np.arange(len(labels)), len(class_names)
    guesses, probabilities = logits.argmax(axis=1), softmax(logits)
    # Only classes that occur, so that an ImageNet model on ten classes gives a small matrix.
    present = np.union1d(labels, guesses)
    confusion = np.zeros((len(present), len(present)), int)
    np.add.at(confusion, (np.searchsorted(present, labels), np.searchsorted(present, guesses)), 1)

    right = np.bincount(labels[labels == guesses], minlength=classes)
    true, guessed = np.bincount(labels, minlength=classes), np.bincount(guesses, minlength=classes)
    per_class = {
        class_names[c]: {
            "precision": right[c].item() / max(guessed[c].item(), 1),
            "recall": right[c].item() / max(true[c].item(), 1),
            "f1": 2 * right[c].item() / (true[c] + guessed[c]).item(),
            "examples": true[c].item(),
        }
        for c in present
    }
    wrong = rows[labels != guesses]
    worst = wrong[np.argsort(probabilities[wrong, labels[wrong]], kind="stable")[:MISTAKES_KEPT]]
    top_k = min(top_k, classes)
    best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    return summary(logits, labels) | {
        "top_k": top_k,
        "top_k_accuracy": float((best == labels[:, None]).any(axis=1).mean()),
        "per_class": per_class,
        "confusion": confusion.tolist(),  # [true, guessed], in the order of `per_class`.
        "worst_mistakes": [
            {
                "path": names[row],
                "label": class_names[labels[row]],
                "predicted": class_names[guesses[row]],
                "probability": float(probabilities[row, guesses[row]]),
            }
            for row in worst
        ],
    }
