"""Adjusts a trained head on `val`, so that its probabilities can be acted on.

Training makes a model too sure of itself, and label smoothing not sure enough. One factor for all
the logits cures both, and changes no answer. The factor is folded into the head's weights, so the
stored model is an ordinary one. The training state is left as it is.
"""

import dataclasses
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.training.callbacks import Callback, Checkpoint, Outcome, Run
from vit_jax.training.saving import host_copies
from vit_jax.transfer import solver
from vit_jax.transfer.probe import kind_of
from vit_jax.workdir.metadata import Weights

LAST_LAYERS = ("params/head/", "params/distill_head/")


class Calibrate(Callback):
    """Also applies `Task.thresholds`. Without a `val`, the head stays as it was trained."""

    scales_logits = True

    def __init__(self, experiment: Any, run: Run) -> None:
        super().__init__(experiment, run)
        self._found: tuple[Weights, dict[str, float]] | None = None

    def on_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        is_last = checkpoint.step == self.experiment.total_steps or checkpoint.record["gave_up_on"]
        if not (is_last and "val" in self.experiment.data.splits):
            return checkpoint
        self._found = self._calibrated(checkpoint.model)
        return dataclasses.replace(checkpoint, model=self._found[0])

    def on_end(self, outcome: Outcome) -> Outcome:
        if "val" not in self.experiment.data.splits:
            return outcome
        # After a kill between the last checkpoint and the results, the work is done again.
        weights, scores = self._found or self._calibrated(outcome.model)
        model = self.experiment.step.placement.put_weights(weights)
        return dataclasses.replace(outcome, model=model, results=outcome.results | scores)

    def _calibrated(self, model: dict[str, Any]) -> tuple[Weights, dict[str, float]]:
        """Returns the adjusted weights, and their scores on `val`."""
        task = self.experiment.task
        val = self.experiment.data.splits["val"]
        (weights,) = host_copies(model)
        placed = self.experiment.step.placement.put_weights(unflatten_dict(weights, sep="/"))
        outputs = np.concatenate(list(self.experiment.predict(placed, val, "Calibrating")))
        targets = np.asarray(task.targets([val.label(row) for row in range(len(val))]))

        gain = 1.0
        if self.scales_logits and kind_of(task) != "numbers":
            gain = solver.best_gain(outputs, targets, kind_of(task))
        outputs = np.float32(gain) * outputs
        for name in [name for name in weights if name.startswith(LAST_LAYERS)]:
            weights[name] = np.float32(gain) * weights[name]
        biases = [f"{layer}bias" for layer in LAST_LAYERS if f"{layer}bias" in weights]
        if task.thresholds and biases:
            thresholds = np.asarray(task.thresholds(outputs, targets), np.float32)
            outputs = outputs - thresholds[None]
            weights |= {name: weights[name] - thresholds for name in biases}
        return weights, task.evaluate(lambda *_: [outputs], {"val": val})


class ApplyThresholds(Calibrate):
    """For a task of the user's own, whose outputs need not be logits."""

    scales_logits = False

    def on_end(self, outcome: Outcome) -> Outcome:
        outcome = super().on_end(outcome)
        experiment = self.experiment
        variables = unflatten_dict(outcome.model, sep="/")
        scores = experiment.score(variables, experiment.data.splits, last=True)
        return dataclasses.replace(outcome, results=outcome.results | scores)
