"""What objectives without labels share: the model has no head, and gives its features."""

from typing import Any

import numpy as np

from vit_jax.inference import neighbours
from vit_jax.messages import say
from vit_jax.tasks.task import Predict, Task

COLLAPSED = 0.01  # Features with a smaller standard deviation say next to nothing.
UNLABELLED_SAMPLE = 256


class Pretraining(Task):
    """Labels, where there are any, only score the features, by their nearest neighbours."""

    main_score, maximize, labels = "knn_accuracy", True, "optional"

    def study(self, labels: list[str]) -> None:
        self.names = []

    def targets(self, labels: list[str]) -> np.ndarray:
        return np.zeros((len(labels), 0), np.float32)

    def evaluate(self, predict: Predict, splits: dict[str, Any]) -> dict[str, float]:
        def features(split: Any, name: str) -> np.ndarray:
            return np.concatenate(list(predict(split, f"Features of {name}")))

        train, held_out = splits["train"], [name for name in splits if name != "train"]
        rows = np.arange(len(train))[:UNLABELLED_SAMPLE]
        bank = train.take(neighbours.bank_rows(train.labels) if held_out else rows)
        known, classes = features(bank, "train"), len(train.examples.class_names)
        scores = {"train_feature_spread": (std := neighbours.feature_std(known))}
        if std < COLLAPSED:
            say(
                "Warning: the features have collapsed: every image gets nearly the same ones (a "
                f"standard deviation of {std:.1g}). If that lasts, lower the learning rate."
            )
        for name in held_out:
            votes = neighbours.votes(features(splits[name], name), known, bank.labels, classes)
            right = votes.argmax(axis=-1) == splits[name].labels
            scores |= {f"{name}_knn_accuracy": float(right.mean()), f"{name}_examples": len(right)}
        return scores
