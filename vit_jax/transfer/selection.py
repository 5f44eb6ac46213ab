"""Scores a pretrained start before training, and keeps it unless fine-tuning clearly beats it."""

import dataclasses
import math
from typing import Any

from vit_jax.datasets.splitting import MIN_VAL_GROUPS, independent_count
from vit_jax.messages import as_text, is_fraction, say
from vit_jax.training.callbacks import Checkpoint, Outcome, Run
from vit_jax.training.keep_best import KeepBest
from vit_jax.training.saving import host_copies
from vit_jax.training.state import TrainState
from vit_jax.transfer import probe


class KeepStartUnlessBeaten(KeepBest):
    def __init__(self, experiment: Any, run: Run) -> None:
        self.start_scores: dict[str, float] = dict(run.record.get("start", {}))
        self.defends_start: bool = run.record.get("defends_start", False)
        super().__init__(experiment, run)

    @property
    def is_settled(self) -> bool:
        """Whether the run keeps its first weights, with no choice by `val`."""
        return self.best == {"step": 0}

    def keeps_weights(self) -> bool:
        return self.defends_start or super().keeps_weights()

    def on_start(self, state: TrainState) -> None:
        experiment = self.experiment
        model = experiment.model
        if self.run.record.get("step") or not model.is_usable:
            return
        splits = experiment.data.splits
        if experiment.data.is_cross_validated:
            self.start_scores = model.scores(experiment, state.variables(), last=True)
        else:  # The test split is looked at only where there is no val.
            shown = {name: x for name, x in splits.items() if name != "test" or "val" not in splits}
            self.start_scores = experiment.score(
                state.variables(), model.inputs_of(shown), last=True
            )

        if model.keeps_first_weights:  # The run ends after one step.
            self.defends_start = True
            self.gave_up = True
            self.best = {"step": 0}
            (self.weights,) = host_copies(experiment.weights_of(state))
            return
        self.defends_start = "val" in splits and probe.comes_first(
            experiment.config, experiment.task
        )
        self.on_evaluation(0, state, self.start_scores)

    def on_evaluation(self, step: int, state: TrainState, scores: dict[str, float]) -> None:
        chooses = self.keeps_weights() or self.experiment.config.train.patience
        if chooses and not self.is_settled:
            super().on_evaluation(step, state, scores)

    def is_clearly_better(self, step: int, score: float) -> bool:
        """Asks for a lead of one standard error, since the best of several is partly luck."""
        if not (self.defends_start and step):
            return True
        start = self.start_scores[f"val_{self.score}"]
        deviation = abs(start * (1 - start)) ** 0.5 if is_fraction(self.score) else abs(start)
        count = independent_count(self.experiment.data.splits["val"].examples)
        return self.sign * (score - start) > deviation / count**0.5

    def on_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = super().on_checkpoint(checkpoint)
        more = {"start": self.start_scores, "defends_start": self.defends_start}
        return dataclasses.replace(checkpoint, record=checkpoint.record | more)

    def on_end(self, outcome: Outcome) -> Outcome:
        outcome = super().on_end(outcome)
        results = dict(outcome.results)
        if self.is_settled:
            del results["chosen_by_val"]
        for name, score in self.start_scores.items():
            if "_examples" not in name:
                results[f"start_{name}"] = score
        return dataclasses.replace(outcome, results=results)

    def tell(self, last_scores: dict[str, Any]) -> None:
        if self.defends_start and not self.best.get("step"):
            why = "fine-tuning was not clearly better on val"
            if self.is_settled:
                why = (
                    f"telling whether fine-tuning helps takes {MIN_VAL_GROUPS} unrelated val images"
                )
            say(
                f"The model is the probe, or the model, that this run began with, since {why}. To "
                "fine-tune all the same, train with --config.transfer.from_probe=false."
            )
            return
        super().tell(last_scores)
        names = [n for n in (f"val_{self.score}", f"test_{self.score}") if n in self.start_scores]
        if not names:
            return
        before = self.start_scores[names[0]]
        after = last_scores.get(names[0], math.nan)
        if self.sign * after < self.sign * before:
            advice = "Use init_from itself, or a lower learning rate, or train.keep_best=true."
            say(
                f"Warning: training ended worse than it began: {names[0].replace('_', ' ')} went "
                f"from {as_text(names[0], before)} to {as_text(names[0], after)}. "
                + (advice if self.weights is None else "")
            )
