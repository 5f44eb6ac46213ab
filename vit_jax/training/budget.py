"""`train.tflop`: a run that takes as many steps as fit in so much compute."""

import bisect
from pathlib import Path

from vit_jax.config import resolve
from vit_jax.messages import InputError
from vit_jax.runtime import hosts
from vit_jax.training.flops import flop_counter
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.variants import with_config
from vit_jax.workdir import runs


def within_budget(experiment: PreparedExperiment, workdir: Path | None) -> PreparedExperiment:
    """Sets the length of the run, now that its steps can be costed."""
    tflop = experiment.config.train.tflop

    def tflop_before_extending() -> float:
        stored = runs.stored_run(workdir) if workdir else None
        return (stored.config | stored.first_length)["train.tflop"] if stored else 0

    first = hosts.on_primary(tflop_before_extending)
    planned = steps_within(first * 1e12, experiment) if 0 < first < tflop else 0
    steps = steps_within(tflop * 1e12, experiment, planned)
    return with_config(experiment, experiment.config, steps).checked()


def steps_within(budget: float, experiment: PreparedExperiment, planned: int = 0) -> int:
    """Returns the length of the longest run that needs no more FLOPs than this, for any seed.

    `planned` is the run's length before --extend, which leaves each resolution where it was.
    """
    first_seed = with_config(experiment, resolve(experiment.config, {"seed": 0}))
    count = flop_counter(first_seed, first_seed.step.initial_state)
    one_step = count(1, 1)
    if one_step > budget:
        raise InputError(
            f"train.tflop={budget / 1e12:g} is less than one step, which takes "
            f"{one_step / 1e12:.3g}."
        )
    lengths = range(1, 2**31 + 1)
    return bisect.bisect(lengths, budget, key=lambda steps: count(steps, planned or steps))
