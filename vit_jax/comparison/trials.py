"""Finished runs as `compare` sees them, from workdirs and from sweeps."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vit_jax.config.defaults import flatten, stored_config
from vit_jax.messages import InputError
from vit_jax.workdir import runs
from vit_jax.workdir.metadata import METADATA_FILE, Metadata, read_json

SWEEP_FILE = "sweep.json"


@dataclasses.dataclass(frozen=True)
class Trial:
    folder: Path
    metadata: Metadata
    config: dict[str, Any]  # With defaults for the keys that are newer than the run.
    results: dict[str, Any] | None  # None until it has finished.
    diverged: bool
    varied: tuple[str, ...] = ()  # By its sweep.

    @property
    def first_config(self) -> dict[str, Any]:
        """The config that it began with, before any --extend."""
        extensions = self.metadata.extensions
        return self.config | ({"train.epochs": extensions[0]["from_epochs"]} if extensions else {})

    @classmethod
    def read(cls, folder: Path, varied: Iterable[str] = ()) -> "Trial":
        metadata, file = Metadata.read(folder), folder / runs.RESULTS_FILE
        if not metadata.config:
            raise InputError(f"{folder} holds a model that was not trained here, and no run.")
        config = flatten(stored_config(metadata.config))
        results = read_json(file) if file.is_file() else None
        diverged = (folder / runs.DIVERGED_FILE).is_file()
        return cls(folder, metadata, config, results, diverged, tuple(varied))


def is_run(folder: Path) -> bool:
    return (folder / METADATA_FILE).is_file()


def varied_in(sweep: Path) -> dict[str, list[Any]]:
    """Each key's values, in the order in which they were first asked for."""
    file = sweep / SWEEP_FILE
    stored = read_json(file).get("vary", {}) if file.is_file() else {}
    return {key: [tuple(x) if isinstance(x, list) else x for x in stored[key]] for key in stored}


def trials_in(sweep: Path) -> list[Trial]:
    """In the order of the sweep's values, so that its first ones are the baseline."""
    vary = varied_in(sweep)

    def order(trial: Trial) -> tuple[list[int], bool, int]:
        values = [(trial.first_config.get(key), known) for key, known in vary.items()]
        ranks = [known.index(x) if x in known else len(known) for x, known in values]
        return ranks, bool(trial.metadata.extensions), trial.config["seed"]

    folders = sorted(sweep.iterdir()) if sweep.is_dir() else []
    return sorted((Trial.read(folder, vary) for folder in folders if is_run(folder)), key=order)


def find_trials(names: Iterable[str | Path]) -> list[Trial]:
    found: dict[Path, Trial] = {}
    for folder in (Path(os.path.abspath(runs.as_workdir(name))) for name in names):
        if not (trials := [Trial.read(folder)] if is_run(folder) else trials_in(folder)):
            raise InputError(f"{folder} holds no run. Name the --workdir of a run or of a sweep.")
        found |= {trial.folder: found.get(trial.folder, trial) for trial in trials}
    return list(found.values())
