"""Choosing by the `val` split: which weights are the model, and when to stop. Never by `test`."""

import math
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.data.splitting import MIN_VAL_GROUPS, independent_count
from vit_jax.messages import InputError, as_text, is_fraction, say
from vit_jax.runtime import hosts
from vit_jax.training.experiment import Experiment
from vit_jax.training.model import starts_from_probe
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
        experiment, progress = self.experiment, self.progress
        progress.start = scores
        if experiment.keeps_first_model:  # It ends after one step, and keeps its first model.
            progress.defends_start, progress.gave_up_on = True, experiment.total_steps
            progress.best, self.best = {"step": 0}, self._copy_of(state)
            return
        has_val = "val" in experiment.data.splits
        progress.defends_start = has_val and starts_from_probe(experiment.config, experiment.task)
        self.consider(state, scores)

    def _copy_of(self, state: TrainState) -> Weights:
        """Copies the model's weights, since the next step takes over the state's memory."""
        return {n: np.array(hosts.to_host(x)) for n, x in self.experiment.weights_of(state).items()}

    def _beats_start(self, score: float) -> bool:
        """Asks for a lead of one standard error, since the best of several is partly luck."""
        if not (self.progress.defends_start and self.progress.step):
            return True
        start = self.progress.start[f"val_{self.score}"]
        deviation = abs(start * (1 - start)) ** 0.5 if is_fraction(self.score) else abs(start)
        count = independent_count(self.experiment.data.splits["val"].examples)
        return self.sign * (score - start) > deviation / count**0.5

    def consider(self, state: TrainState, scores: dict[str, float]) -> None:
        """Keeps these weights if they are the best so far. Of equal scores, the lower loss wins."""
        keeps = self.keys.keep_best or self.progress.defends_start
        if self._is_settled or not (keeps or self.keys.patience):
            return
        if f"val_{self.score}" not in scores:
            raise InputError(f"The task's main_score is {self.score}, which its scores lack.")
        rank = [self.sign * scores[f"val_{self.score}"], -scores.get("val_loss", 0.0)]
        progress = self.progress
        progress.waited += 1
        is_best = math.isfinite(rank[0]) and (not progress.best or rank > progress.best["rank"])
        if is_best and self._beats_start(scores[f"val_{self.score}"]):
            progress.best, progress.waited = {"step": progress.step, "rank": rank}, 0
            if keeps:
                self.best = self._copy_of(state)
        if (
            0 < self.keys.patience <= progress.waited
            and progress.step < self.experiment.total_steps
        ):
            progress.gave_up_on = self.experiment.total_steps

    @property
    def _is_settled(self) -> bool:
        """Whether the run keeps its first model with no choice by `val`."""
        return self.progress.best == {"step": 0}

    @property
    def gave_up(self) -> bool:
        return self.progress.gave_up_on == self.experiment.total_steps

    def model(self, state: TrainState) -> dict[str, Any]:
        """The variables that are the MODEL, on the devices."""
        best = self.best and self.experiment.step.placement.put_weights(self.best)
        return unflatten_dict(best or self.experiment.weights_of(state), sep="/")

    def results(self, state: TrainState) -> dict[str, Any]:
        """The scores of the weights that are the model."""
        progress, scores = self.progress, dict(self.progress.scores)
        earlier = self.best is not None and progress.best["step"] != progress.step
        if earlier or self.gave_up:
            scores = {name: x for name, x in scores.items() if not (earlier and "_raw" in name)}
            scores |= self.experiment.evaluate(self.model(state), last=True)
        scores |= {"best_step": progress.best["step"]} if self.best is not None else {}
        is_chosen = (self.best is not None or self.gave_up) and not self._is_settled
        scores |= {"chosen_by_val": True} if is_chosen else {}
        scores |= {"stopped_early": True} if self.gave_up else {}
        scores |= {f"start_{n}": x for n, x in progress.start.items() if "_examples" not in n}
        if hosts.is_primary():
            self._tell()
        return scores

    def _tell(self) -> None:
        progress = self.progress
        if self.gave_up and not self._is_settled:
            say(f"Stopped early: no better val {self.score} in {progress.waited} evaluation(s).")
        if progress.defends_start and not progress.best.get("step"):
            why = "fine-tuning was not clearly better on val"
            if self._is_settled:
                why = (
                    f"telling whether fine-tuning helps takes {MIN_VAL_GROUPS} unrelated val images"
                )
            return say(
                f"The model is the probe, or the model, that this run began with, since {why}. To "
                "fine-tune all the same, train with --config.transfer.from_probe=false."
            )
        if self.best is not None:
            say(
                f"The model is step {progress.best['step']:,}'s, the best by val {self.score}. "
                "That score was used for choosing, and so is a little high."
            )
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
