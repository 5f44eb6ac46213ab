"""Where a classifier fails, and how far its score and its own confidence can be believed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MISTAKES_KEPT = 24
CALIBRATION_BINS = 15  # As in Guo et al. 2017, arXiv:1706.04599.


def where_it_fails(
    logits: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    paths: Sequence[str],
    top_k: int = 5,
) -> dict[str, Any]:
    """Returns per-class scores, the confusion matrix, the worst mistakes and the calibration."""
    from scipy import special

    guesses = logits.argmax(axis=1)
    probabilities = special.softmax(logits, axis=-1)
    is_right = labels == guesses
    # Only classes that occur, so that an ImageNet model on ten classes gives a small matrix.
    present = np.union1d(labels, guesses)
    confusion = np.zeros((len(present), len(present)), int)
    np.add.at(confusion, (np.searchsorted(present, labels), np.searchsorted(present, guesses)), 1)
    per_class = {class_names[c]: _class_scores(confusion, n) for n, c in enumerate(present)}
    wrong = np.flatnonzero(~is_right)
    worst = wrong[np.argsort(probabilities[wrong, labels[wrong]], kind="stable")[:MISTAKES_KEPT]]
    top_k = min(top_k, len(class_names))
    best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    return {
        "top_k": top_k,
        "top_k_accuracy": float((best == labels[:, None]).any(axis=1).mean()),
        "per_class": per_class,
        "confusion": confusion.tolist(),  # [true, guessed], in the order of `per_class`.
        "worst_mistakes": [
            _mistake(paths[row], labels[row], probabilities[row], class_names)
            for row in worst.tolist()
        ],
        "accuracy_interval": accuracy_interval(float(is_right.mean()), len(labels)),
    } | calibration(probabilities.max(axis=1), is_right)


def _class_scores(confusion: np.ndarray, number: int) -> dict[str, Any]:
    """Scores one class. scikit-learn would too, but takes a second to import."""
    hits = int(confusion[number, number])
    examples = int(confusion[number].sum())
    guessed = int(confusion[:, number].sum())
    return {
        "precision": hits / max(guessed, 1),
        "recall": hits / max(examples, 1),
        "f1": 2 * hits / (examples + guessed),
        "examples": examples,
    }


def every_mistake(
    logits: np.ndarray, labels: np.ndarray, class_names: Sequence[str], paths: Sequence[str]
) -> list[dict[str, Any]]:
    """Lists every mistake, with the most confident first."""
    from scipy import special

    probabilities = special.softmax(logits.astype(float), axis=-1)
    wrong = np.flatnonzero(probabilities.argmax(axis=-1) != labels)
    surest = wrong[np.argsort(-probabilities[wrong].max(axis=-1), kind="stable")]
    return [_mistake(paths[row], labels[row], probabilities[row], class_names) for row in surest]


def _mistake(
    path: str, label: int, probabilities: np.ndarray, class_names: Sequence[str]
) -> dict[str, Any]:
    return {
        "path": path,
        "label": class_names[label],
        "predicted": class_names[int(probabilities.argmax())],
        "probability": float(probabilities.max()),
    }


def accuracy_interval(accuracy: float, count: float) -> list[float]:
    """Returns Wilson's 95% interval for so many independent examples. Other seeds are not in it."""
    z = 1.959964
    half = z * (accuracy * (1 - accuracy) / count + z**2 / 4 / count**2) ** 0.5
    ends = ((accuracy + z**2 / 2 / count + x) / (1 + z**2 / count) for x in (-half, half))
    return [min(max(end, 0.0), 1.0) for end in ends]


def calibration(confidence: np.ndarray, is_right: np.ndarray) -> dict[str, Any]:
    """Returns the expected calibration error: of answers given at 80%, 80% should be right."""
    bins = np.ceil(np.nan_to_num(confidence) * CALIBRATION_BINS)
    rows = [
        {
            "confidence": float(confidence[in_bin].mean()),
            "accuracy": float(is_right[in_bin].mean()),
            "examples": int(in_bin.sum()),
        }
        for in_bin in (bins == number for number in np.unique(bins))
    ]
    gaps = sum(row["examples"] * abs(row["confidence"] - row["accuracy"]) for row in rows)
    return {"calibration_error": gaps / len(is_right), "reliability": rows}
