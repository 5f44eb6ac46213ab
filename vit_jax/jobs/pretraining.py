"""A task whose model has no head. Its features are scored by their nearest neighbours."""

import numpy as np

from vit_jax.inference import neighbours
from vit_jax.inference.image_runner import run_over
from vit_jax.jobs.images import ImageJob
from vit_jax.jobs.job import Variables
from vit_jax.messages import say

COLLAPSED = 0.01  # A spread of features below which they say next to nothing.
UNLABELLED_SAMPLE = 256


class PretrainingJob(ImageJob):
    def evaluate(self, variables: Variables, *, last: bool) -> dict[str, float]:
        train, held_out = self.splits["train"], [name for name in self.splits if name != "train"]
        bank = train.take(
            neighbours.voters(train.labels)
            if held_out
            else np.arange(len(train))[:UNLABELLED_SAMPLE]
        )
        features = run_over(self._outputs, variables, bank, "Features of train")
        scores = {"train_feature_spread": (spread := neighbours.spread(features))}
        if spread < COLLAPSED:
            say(
                f"Warning: the features have collapsed: every picture gets nearly the same ones "
                f"(a spread of {spread:.1g}). If that lasts, lower the learning rate."
            )
        classes = len(self.data.class_names)
        for name in held_out:
            votes = neighbours.votes(self.outputs(variables, name), features, bank.labels, classes)
            right = votes.argmax(axis=-1) == self.splits[name].labels
            scores |= {f"{name}_knn_accuracy": float(right.mean()), f"{name}_examples": len(right)}
        return scores
