"""What objectives without labels share: the model has no head, and gives its features."""

from typing import Any

import numpy as np

from vit_jax.inference import neighbours
from vit_jax.messages import say
from vit_jax.tasks.task import Predict, Task

COLLAPSED = 0.01  # Features with a smaller standard deviation are nearly alike for all images.
UNLABELLED_SAMPLE = 256  # How many images that is measured on, if no split is held out.


class Pretraining(Task):
    """The base of objectives without labels. Any labels only score the features, by k-NN."""

    main_score = "knn_accuracy"
    maximize = True
    labels = "optional"

    def study(self, labels: list[str]) -> None:
        self.names = []

    def targets(self, labels: list[str]) -> np.ndarray:
        return np.zeros((len(labels), 0), np.float32)

    def evaluate(self, predict: Predict, splits: dict[str, Any]) -> dict[str, float]:
        def features(split: Any, name: str) -> np.ndarray:
            return np.concatenate(list(predict(split, f"Features of {name}")))

        train = splits["train"]
        held_out = [name for name in splits if name != "train"]
        rows = np.arange(len(train))[:UNLABELLED_SAMPLE]
        bank = train.take(neighbours.bank_rows(train.labels) if held_out else rows)
        bank_features = features(bank, "train")
        std = neighbours.feature_std(bank_features)
        scores = {"train_feature_spread": std}
        if std < COLLAPSED:
            say(
                "Warning: the features have collapsed: every image gets nearly the same ones (a "
                f"standard deviation of {std:.1g}). If this continues, lower the learning rate."
            )
        num_classes = len(train.examples.class_names)
        for name in held_out:
            queries = features(splits[name], name)
            votes = neighbours.votes(queries, bank_features, bank.labels, num_classes)
            correct = votes.argmax(axis=-1) == splits[name].labels
            scores[f"{name}_knn_accuracy"] = float(correct.mean())
            scores[f"{name}_examples"] = len(correct)
        return scores
