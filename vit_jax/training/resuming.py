"""Goes on with the run that is stored in a workdir, if the experiment is the same one."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax import registry
from vit_jax.config.builders import total_steps
from vit_jax.config.keys import flatten, nest
from vit_jax.config.own_keys import REQUIRED, keys_for
from vit_jax.messages import InputError
from vit_jax.runtime import hosts
from vit_jax.training.budget import steps_within
from vit_jax.training.experiment import Solved
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.workdir import runs, same_run
from vit_jax.workdir.metadata import (
    Metadata,
    Weights,
    length_key,
)
from vit_jax.workdir.rebuilding import is_stored
from vit_jax.workdir.restoring import StoredCheckpoints
from vit_jax.workdir.runs import METRICS_FILE, whole_lines
from vit_jax.workdir.same_outputs import require_same_outputs
from vit_jax.workdir.training_code import training_changes


def require_same_run(experiment: PreparedExperiment, workdir: Path, extend: bool) -> None:
    """Refuses a stored run of another config, other data, or code that computes something else."""
    checkpoints = StoredCheckpoints(workdir)
    if (workdir / runs.RESULTS_FILE).exists() and not checkpoints.steps():
        raise InputError(
            f"{workdir} holds a finished run whose checkpoints are gone. Training again would "
            "overwrite its results: choose another --workdir."
        )
    if isinstance(experiment, Solved):
        experiment.require_same_run(workdir)
        return
    same_run.require_same_run(workdir, as_resumed(experiment, workdir, extend), experiment.metadata)
    if saved := checkpoints.newest_intact_model():
        weights, outputs = saved
        allowed = experiment.permissions.allow_changed_code
        require_same_outputs(
            experiment.reference,
            outputs,
            weights,
            workdir,
            allow_changed_code=allowed,
            resuming=True,
        )


def as_resumed(
    experiment: PreparedExperiment, workdir: Path, extend: bool, step: int = 0
) -> Metadata:
    """Returns the stored metadata with what may change: the inputs' paths, new keys, the length."""
    stored = Metadata.read(workdir)
    today = experiment.metadata
    keys = keys_for(today.config)  # A class of the user's own may have gained a field.
    config = {
        name: keys[name].default for name in today.config if keys[name].default is not REQUIRED
    }
    config |= stored.config
    config |= {name: x for name, x in today.config.items() if name in same_run.MAY_CHANGE}
    if is_stored(experiment.model.module, stored):
        stored = dataclasses.replace(stored, model=today.model)
    if not (extend and same_run.is_longer(today.config, config)):
        return dataclasses.replace(stored, config=config)
    key = length_key(config)
    unit = key.removeprefix("train.")
    extension = {"at_step": step, f"from_{unit}": config[key], f"to_{unit}": today.config[key]}
    config[key] = today.config[key]
    return dataclasses.replace(stored, config=config, extensions=[*stored.extensions, extension])


def may_have_been_fixed(experiment: PreparedExperiment, workdir: Path) -> bool:
    """Says whether the run here diverged, with other code, data or libraries than today's."""
    if not (workdir / runs.DIVERGED_FILE).is_file():
        return False
    stored = Metadata.read(workdir)
    today = experiment.metadata
    files_before = stored.code[-1]["files"] if stored.code else {}
    has_other_code = training_changes(files_before, experiment.reference.training_code.files)
    return (
        bool(has_other_code) or stored.inputs != today.inputs or stored.versions != today.versions
    )


def rewind_metrics(workdir: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run is about to log again."""
    path = workdir / METRICS_FILE
    if path.exists():
        ends = [end for line, end in whole_lines(path) if line["step"] <= step]
        os.truncate(path, max(ends, default=0))


def restore(experiment: PreparedExperiment, workdir: Path) -> tuple[dict[str, Any], Weights | None]:
    """Returns the newest checkpoint's record and state. What was logged after it is dropped."""
    shapes = experiment.step.shapes.named_arrays()
    state: Weights = {}

    def read() -> dict[str, Any]:
        stored, record = StoredCheckpoints(workdir).resume() or ({}, {})
        is_older = stored and stored.keys() != shapes.keys()
        state.update(
            registry.module(registry.UPGRADE).state(stored, shapes) if is_older else stored
        )
        logged_seconds = [line["seconds"] for line in runs.read_metrics(workdir)]
        rewind_metrics(workdir, record.get("step", 0))
        # Work that a kill undid still took time.
        return record | {"seconds": max([*logged_seconds, record.get("seconds", 0.0)])}

    record = hosts.on_primary(read)
    return record, from_primary(state, shapes) if record.get("step") else None


def from_primary(arrays: Weights, shapes: dict[str, Any]) -> Weights:
    """Returns the first host's arrays on every host. The others know only their shapes."""
    return hosts.from_primary(
        {n: arrays[n] if arrays else np.zeros(x.shape, x.dtype) for n, x in shapes.items()}
    )


def steps_before_extending(experiment: PreparedExperiment, first_length: dict[str, int]) -> int:
    """Returns the number of steps that the run's first epochs, steps or compute came to."""
    config = nest(flatten(experiment.config) | first_length)
    if config.train.tflop:
        return steps_within(config.train.tflop * 1e12, experiment)
    return total_steps(config, experiment.loader.sampler.steps_per_epoch)
