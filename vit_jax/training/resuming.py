"""Decides whether an experiment may go on with the run that is stored in a workdir."""

import dataclasses
from pathlib import Path

from vit_jax.config.own_keys import REQUIRED, keys_for
from vit_jax.messages import InputError
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.workdir import runs, same_run
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.metadata import Metadata, length_key
from vit_jax.workdir.modules import is_stored
from vit_jax.workdir.training_code import training_changes


def require_same_run(experiment: PreparedExperiment, workdir: Path, extend: bool) -> None:
    """Refuses a stored run of another config, other data, or code that computes something else."""
    checkpoints = Checkpoints(workdir)
    if (workdir / runs.RESULTS_FILE).exists() and not checkpoints.steps():
        raise InputError(
            f"{workdir} holds a finished run whose checkpoints are gone. Training again would "
            "overwrite its results: choose another --workdir."
        )
    same_run.require_same_run(workdir, as_resumed(experiment, workdir, extend), experiment.metadata)
    if saved := checkpoints.newest_intact_model():
        weights, outputs = saved
        allowed = experiment.permissions.allow_changed_code
        experiment.reference.require(
            outputs, weights, workdir, allow_changed_code=allowed, resuming=True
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
