"""Choosing by the `val` split: which weights are the model, and when to stop. Never by `test`."""

import math
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.messages import InputError, as_text, say
from vit_jax.runtime import hosts
from vit_jax.training.experiment import Experiment
from vit_jax.training.monitor import Progress
from vit_jax.training.step import TrainState
from vit_jax.workdir.metadata import Weights


class Selection:
    def __init__(self, experiment: Experiment, progress: Progress, best: Weights | None) -> None:
        self.experiment, self.keys, self.progress = experiment, experiment.config.train, progress
        self.best = best
        self.score, maximize = experiment.metadata.main_score
        self.sign = 1 if maximize else -1

    def consider_start(self, state: TrainState, scores: dict[str, float]) -> None:
        self.progress.start = scores
        self.consider(state, scores)

    def consider(self, state: TrainState, scores: dict[str, float]) -> None:
        """Keeps these weights if they are the best so far. Of equal scores, the lower loss wins."""
        if not (self.keys.keep_best or self.keys.patience):
            return
        if f"val_{self.score}" not in scores:
            raise InputError(f"The task's main_score is {self.score}, which its scores lack.")
        rank = [self.sign * scores[f"val_{self.score}"], -scores.get("val_loss", 0.0)]
        progress = self.progress
        progress.waited += 1
        if math.isfinite(rank[0]) and (not progress.best or rank > progress.best["rank"]):
            progress.best, progress.waited = {"step": progress.step, "rank": rank}, 0
            if self.keys.keep_best:  # A copy, since the next step takes over the state's memory.
                self.best = {n: np.array(hosts.to_host(x)) for n, x in state.weights().items()}
        if (
            0 < self.keys.patience <= progress.waited
            and progress.step < self.experiment.total_steps
        ):
            progress.gave_up_on = self.experiment.total_steps

    @property
    def gave_up(self) -> bool:
        return self.progress.gave_up_on == self.experiment.total_steps

    def model(self, state: TrainState) -> dict[str, Any]:
        """The variables that are the MODEL, on the devices."""
        best = self.best and self.experiment.step.placement.put_weights(self.best)
        return unflatten_dict(best or state.weights(), sep="/")

    def results(self, state: TrainState) -> dict[str, Any]:
        """The scores of the weights that are the model."""
        progress, scores = self.progress, dict(self.progress.scores)
        earlier = self.best is not None and progress.best["step"] != progress.step
        if earlier or self.gave_up:
            scores = {name: x for name, x in scores.items() if not (earlier and "_raw" in name)}
            scores |= self.experiment.evaluate(self.model(state), last=True)
        scores |= {"best_step": progress.best["step"]} if self.best is not None else {}
        scores |= {"stopped_early": True} if self.gave_up else {}
        scores |= {f"start_{n}": x for n, x in progress.start.items() if "_examples" not in n}
        if hosts.is_primary():
            self._tell()
        return scores

    def _tell(self) -> None:
        progress = self.progress
        if self.gave_up:
            say(f"Stopped early: no better val {self.score} in {progress.waited} evaluation(s).")
        if self.best is not None:
            say(f"The model is step {progress.best['step']:,}'s, the best by val {self.score}.")
        name = next(
            (n for n in (f"val_{self.score}", f"test_{self.score}") if n in progress.start), ""
        )
        if (
            name
            and self.sign * progress.scores.get(name, math.nan) < self.sign * progress.start[name]
        ):
            before, after = (as_text(name, x[name]) for x in (progress.start, progress.scores))
            advice = "Use init_from itself, or a lower learning rate, or train.keep_best=true."
            say(
                f"Warning: training ended worse than it began: {name.replace('_', ' ')} went from "
                f"{before} to {after}. " + (advice if self.best is None else "")
            )
