"""`train.keep_best` and `train.patience`: choosing the weights, and when to stop, by `val`."""

import dataclasses
import math
from typing import Any

from flax.traverse_util import unflatten_dict

from vit_jax.messages import InputError, say
from vit_jax.runtime import hosts
from vit_jax.training.callbacks import Callback, Checkpoint, Outcome, Run
from vit_jax.training.experiment import Experiment
from vit_jax.training.resuming import from_primary
from vit_jax.training.saving import host_copies
from vit_jax.training.state import TrainState
from vit_jax.workdir.metadata import Weights
from vit_jax.workdir.restoring import StoredCheckpoints


def val_rank(scores: dict[str, Any], main_score: str, maximize: bool) -> list[float]:
    """Orders models by their main score on `val`. Of equal scores, the lower loss is better."""
    score = scores[f"val_{main_score}"]
    return [score if maximize else -score, -scores.get("val_loss", 0.0)]


class KeepBest(Callback):
    def __init__(self, experiment: Any, run: Run) -> None:
        super().__init__(experiment, run)
        self.score, maximize = experiment.metadata.main_score
        self.sign = 1 if maximize else -1
        self.best: dict[str, Any] = dict(run.record.get("best", {}))  # The best `step` and `rank`.
        self.waited = run.record.get("waited", 0)  # Evaluations since the best one.
        self.gave_up = bool(run.record.get("gave_up_on"))
        if self.gave_up and run.steps:  # The run has been extended since.
            self.gave_up = False
            self.waited = 0
        self.weights: Weights | None = None  # The best step's weights, if they are kept.
        if self.best and experiment.config.train.keep_best:
            stored = StoredCheckpoints(run.workdir).newest_model()[0] if hosts.is_primary() else {}
            self.weights = from_primary(stored, experiment.step.shapes.weights())

    def on_evaluation(self, step: int, state: TrainState, scores: dict[str, float]) -> None:
        """Keeps these weights if they are the best so far."""
        if f"val_{self.score}" not in scores:
            raise InputError(
                f"The task's main_score is {self.score}, but the task returns no score of that "
                "name."
            )
        rank = val_rank(scores, self.score, maximize=self.sign > 0)
        is_highest = math.isfinite(rank[0]) and (not self.best or rank > self.best["rank"])
        self.waited += 1
        if is_highest:
            self.best = {"step": step, "rank": rank}
            self.waited = 0
            if self.experiment.config.train.keep_best:
                (self.weights,) = host_copies(state.weights())
        is_out_of_patience = 0 < self.experiment.config.train.patience <= self.waited
        self.gave_up = is_out_of_patience and step < self.experiment.total_steps

    def has_finished(self) -> bool:
        return self.gave_up

    def on_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        record = checkpoint.record | {"best": self.best, "waited": self.waited}
        return dataclasses.replace(
            checkpoint, record=record, model=self.weights or checkpoint.model
        )

    def on_end(self, outcome: Outcome) -> Outcome:
        """Makes the best weights the model, and their scores the results."""
        experiment = self.experiment
        model = outcome.model
        results = dict(outcome.results)
        is_earlier = self.weights is not None and self.best["step"] != outcome.step
        if is_earlier:
            model = experiment.step.placement.put_weights(self.weights)
            results = {name: x for name, x in results.items() if not name.endswith("_raw")}
        if is_earlier or self.gave_up:
            results |= experiment.model.scores(
                experiment, unflatten_dict(model, sep="/"), last=True
            )
        if self.weights is not None:
            results["best_step"] = self.best["step"]
        if self.weights is not None or self.gave_up:
            results["chosen_by_val"] = True
        if self.gave_up:
            results["stopped_early"] = True
        if hosts.is_primary():
            self.tell(outcome.results)
        return dataclasses.replace(outcome, model=model, results=results)

    def tell(self, last_scores: dict[str, Any]) -> None:
        """Says what was chosen."""
        if self.gave_up:
            say(f"Stopped early: no better val {self.score} in {self.waited} evaluation(s).")
        if self.weights is not None:
            say(
                f"The model has the weights of step {self.best['step']:,}, the best by val "
                f"{self.score}. That score was used for choosing, and so is a little high."
            )


def with_keep_best(experiment: Experiment) -> Experiment:
    if "val" not in experiment.data.splits:
        raise InputError(
            "train.keep_best and train.patience choose by a val split, and never by test. This "
            "data has none: hold one out, with --config.data.val_fraction=0.1."
        )
    if any(isinstance(x, type) and issubclass(x, KeepBest) for x in experiment.callbacks):
        return experiment
    # This callback comes first, so that the others are given the weights that it has chosen.
    return dataclasses.replace(experiment, callbacks=(KeepBest, *experiment.callbacks))
