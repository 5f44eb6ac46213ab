"""One trial of a sweep: a config and its folder, and how it is trained."""

import dataclasses
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax import registry
from vit_jax.config.keys import flatten
from vit_jax.messages import Diverged, as_text
from vit_jax.training import run
from vit_jax.training.optimizer import TRACED
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.train import fit
from vit_jax.workdir import runs


@dataclasses.dataclass(frozen=True)
class Planned:
    config: ConfigDict
    folder: Path
    varied: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def program(self) -> str:
        """A key for the compiled step. Trials with the same key share their data and their code."""
        # Any other optimiser gets its weight decay as a constant.
        ours = self.config.optimizer.name in registry.OPTIMIZERS
        free = {"seed", *(f"optimizer.{name}" for name in (TRACED if ours else ["learning_rate"]))}
        fixed = sorted((k, v) for k, v in flatten(self.config).items() if k not in free)
        return repr(fixed)

    @property
    def ended(self) -> bool:
        return any(
            (self.folder / name).exists() for name in (runs.RESULTS_FILE, runs.DIVERGED_FILE)
        )


def run_trial(trial: Planned, experiment: PreparedExperiment) -> str:
    """Trains one trial, and gives a line that says how it ended."""
    try:
        results = fit(experiment, run.Request(trial.folder, brief=True))
    except Diverged as error:
        return str(error).partition(". ")[0]
    score = experiment.metadata.main_score[0]
    shown = [name for name in (f"val_{score}", f"test_{score}") if name in results]
    return ", ".join(f"{name.replace('_', ' ')} {as_text(name, results[name])}" for name in shown)
