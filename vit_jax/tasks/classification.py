"""Classification: one class for each picture, learned by cross-entropy."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.tasks.task import Task
from vit_jax.tasks.trust import accuracy_interval, calibration

MISTAKES_KEPT = 24


class Classification(Task):
    main_score, maximize, categorical, finished = "accuracy", True, True, "probabilities"
    label_smoothing: float = 0.0  # The share of each target that is spread over all the classes.

    def study(self, labels: list[str]) -> None:
        """`names` are the data's classes already, in the data's order."""

    def targets(self, labels: list[str]) -> np.ndarray:
        """A 1 for the class and 0 for the others, so that Mixup can blend two of them."""
        targets = np.zeros((len(labels), len(self.names)), np.float32)
        numbers = _numbers(tuple(self.names))
        targets[np.arange(len(labels)), [numbers[label] for label in labels]] = 1
        return targets

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        share = self.label_smoothing
        smoothed = (1 - share) * targets + share / targets.shape[-1]
        return {
            "loss": -(smoothed * jax.nn.log_softmax(outputs)).sum(axis=-1),
            # For a mixed picture, the class with the larger share is the right one.
            "accuracy": (outputs.argmax(-1) == targets.argmax(-1)).astype(jnp.float32),
        }

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        labels, shifted = targets.argmax(-1), outputs - outputs.max(-1, keepdims=True)
        losses = np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(labels)), labels]
        right = outputs.argmax(-1) == labels
        return {"accuracy": float(right.mean()), "loss": float(losses.mean(dtype=float))}

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        return where_it_fails(outputs, targets.argmax(-1), self.names, paths, top_k)

    def mistakes(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str]
    ) -> list[dict[str, Any]]:
        """All of them, with the one that the model was surest of first."""
        chances, labels = softmax(outputs.astype(float)), targets.argmax(-1)
        wrong = np.flatnonzero(chances.argmax(-1) != labels)
        surest = wrong[np.argsort(-chances[wrong].max(-1), kind="stable")]
        return [_mistake(paths[row], labels[row], chances[row], self.names) for row in surest]

    def finish(self, outputs: Any) -> Any:
        return softmax(outputs) if isinstance(outputs, np.ndarray) else jax.nn.softmax(outputs)

    def predictions(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        chances = np.asarray(self.finish(outputs))
        best = np.argsort(-chances, axis=1, kind="stable")[:, :top_k]
        return [
            {"labels": [self.names[c] for c in classes], "probabilities": row[classes].tolist()}
            for row, classes in zip(chances, best, strict=True)
        ]


@functools.lru_cache(maxsize=4)
def _numbers(names: tuple[str, ...]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def softmax(logits: np.ndarray) -> np.ndarray:
    exps = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exps / exps.sum(axis=-1, keepdims=True)


def where_it_fails(
    logits: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    names: Sequence[str],
    top_k: int = 5,
) -> dict[str, Any]:
    """A score with nothing to divide by is 0."""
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
    return {
        "top_k": top_k,
        "top_k_accuracy": float((best == labels[:, None]).any(axis=1).mean()),
        "per_class": per_class,
        "confusion": confusion.tolist(),  # [true, guessed], in the order of `per_class`.
        "worst_mistakes": [
            _mistake(names[row], labels[row], probabilities[row], class_names)
            for row in worst.tolist()
        ],
        "accuracy_interval": accuracy_interval(labels == guesses),
    } | calibration(probabilities.max(axis=1), labels == guesses)


def _mistake(path: str, label: int, chances: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    guess = {"predicted": names[int(chances.argmax())], "probability": float(chances.max())}
    return {"path": path, "label": names[label]} | guess
