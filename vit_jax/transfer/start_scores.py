"""Scores a start that can do the task already, so that one can see what training added."""

import dataclasses
import math
from typing import Any

from vit_jax.messages import as_text, say
from vit_jax.training.callbacks import Checkpoint, Outcome, Run
from vit_jax.training.keep_best import KeepBest
from vit_jax.training.state import TrainState


def as_start(scores: dict[str, float]) -> dict[str, float]:
    """Names the scores of what training began from, as `results.json` has them."""
    return {f"start_{name}": x for name, x in scores.items() if "_examples" not in name}


class ScoreStart(KeepBest):
    """With `train.keep_best`, the start also counts as a candidate for the best model."""

    def __init__(self, experiment: Any, run: Run) -> None:
        super().__init__(experiment, run)
        self.start_scores: dict[str, float] = dict(run.record.get("start", {}))

    def on_start(self, state: TrainState) -> None:
        if self.run.record.get("step"):
            return
        splits = self.experiment.data.splits
        # The test split is looked at only where there is no val.
        shown = {name: x for name, x in splits.items() if name != "test" or "val" not in splits}
        self.start_scores = self.experiment.score(state.variables(), shown, last=True)
        self.on_evaluation(0, state, self.start_scores)

    def on_evaluation(self, step: int, state: TrainState, scores: dict[str, float]) -> None:
        keys = self.experiment.config.train
        if keys.keep_best or keys.patience:
            super().on_evaluation(step, state, scores)

    def on_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        checkpoint = super().on_checkpoint(checkpoint)
        record = checkpoint.record | {"start": self.start_scores}
        return dataclasses.replace(checkpoint, record=record)

    def on_end(self, outcome: Outcome) -> Outcome:
        outcome = super().on_end(outcome)
        scores = as_start(self.start_scores)
        return dataclasses.replace(outcome, results=outcome.results | scores)

    def tell(self, last_scores: dict[str, Any]) -> None:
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
