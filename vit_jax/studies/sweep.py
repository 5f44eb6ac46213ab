"""Runs every trial of a sweep that has not ended, each as an ordinary workdir."""

import datetime
import itertools
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax.comparison.groups import Comparison, compare_trials
from vit_jax.comparison.trials import is_run, trials_in
from vit_jax.experiment import Experiment, prepare
from vit_jax.inference.witness import Trust
from vit_jax.messages import InputError, RunError, as_text, cannot_write, say
from vit_jax.studies.planning import Planned, plan_trials, record_values
from vit_jax.training.progress import Diverged, Stopwatch
from vit_jax.workdir import runs

DIVERGED_FOLDER = ".diverged"


def sweep(
    config: ConfigDict | str | Path,
    workdir: str | Path,
    vary: Mapping[str, Sequence[Any]] | None = None,
    *,
    seeds: int = 3,
    overrides: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (1, 1),
    slurm: Mapping[str, Any] | None = None,
    code: str | Path | Sequence[str | Path] = (),
    allow_changed_code: bool = False,
) -> list[dict[str, Any]]:
    """Trains every combination of the values with each seed, and returns what `compare` does.

    The test split stays unseen, unless `overrides` has {"data.score_test": True}.
    """
    trust = Trust.of(code, allow_changed_code)
    folder = runs.as_workdir(workdir)
    trials = plan_trials(config, overrides or {}, vary or {}, seeds, folder)
    comparison = run_sweep(trials, folder, list(vary or {}), shard, slurm, trust)
    for note in comparison.notes if comparison else ():
        say(f"Note: {note}")
    return comparison.rows if comparison else []


def run_sweep(
    trials: list[Planned],
    folder: Path,
    keys: list[str],
    shard: tuple[int, int],
    slurm: Mapping[str, Any] | None,
    trust: Trust,
) -> Comparison | None:
    """There is no comparison if this shard has no trial, and no other has finished one."""
    if is_run(folder):
        raise InputError(f"{folder} holds a single run. Give the sweep another --workdir.")
    if not 0 <= shard[0] <= shard[1] > 0:
        raise InputError(f"--shard={shard[0]}/{shard[1]} must be I/N, with I from 1 to N.")
    if any(trial.config.runtime.coordinator for trial in trials):
        raise InputError("A sweep runs each trial on one host. To use many, give each a --shard.")
    last, retried = None, []
    for trial, last in _experiments(trials, trust):
        if last.may_have_been_fixed(trial.folder):
            retried.append(trial)
        else:
            last.check(trial.folder)
    mine = trials[(shard[0] - 1) % shard[1] :: shard[1]]
    try:
        record_values(folder, trials, keys)
        for trial in filter(mine.__contains__, retried):
            _set_aside(trial.folder)
    except OSError as error:
        raise cannot_write(folder, error, "--workdir") from error
    waiting = [trial for trial in mine if not trial.ended]
    say(f"{len(mine)} trial(s), of which {len(waiting)} are still to run.")
    if slurm is not None:
        from vit_jax.studies.slurm import run_on_slurm

        run_on_slurm(waiting, folder, slurm, trust)
    else:
        _run_here(waiting, trust, last if trials[0].program == trials[-1].program else None)
    found = trials_in(folder)
    if mine and not any(trial.results for trial in found):
        raise RunError("Every trial diverged. Try a lower optimizer.learning_rate.")
    return compare_trials(found) if any(trial.results for trial in found) else None


def _set_aside(workdir: Path) -> None:
    """A trial starts afresh, since its checkpoints come from the code that made it diverge."""
    (home := workdir.parent / DIVERGED_FOLDER).mkdir(exist_ok=True)
    kept = workdir.rename(Path(tempfile.mkdtemp(prefix="", dir=home), workdir.name))
    say(f"{workdir.name} diverged with other code or data, and starts again. It is now {kept}.")


def _experiments(
    trials: list[Planned], trust: Trust, ready: Experiment | None = None
) -> Iterator[tuple[Planned, Experiment]]:
    """One is alive at a time, since each holds its data."""
    for _, group in itertools.groupby(trials, lambda trial: trial.program):
        experiment, ready = ready, None
        for trial in group:
            experiment = experiment or prepare(trial.config, None, trust)
            experiment.become(trial.config)
            yield trial, experiment


def _run_here(trials: list[Planned], trust: Trust, ready: Experiment | None) -> None:
    started = time.perf_counter()
    for done, (trial, experiment) in enumerate(_experiments(trials, trust, ready), start=1):
        say(f"Trial {done}/{len(trials)}: {trial.folder.name}")
        outcome = run_trial(trial, experiment)
        left = round((time.perf_counter() - started) / done * (len(trials) - done))
        say(f"  {outcome}." + f" About {datetime.timedelta(seconds=left)} left." * bool(left))


def run_trial(trial: Planned, experiment: Experiment) -> str:
    """Says how it ended."""
    try:
        results = experiment.run(trial.folder, Stopwatch(), brief=True)
    except Diverged as error:
        return str(error).partition(". ")[0]
    score = experiment.job.metadata.main_score[0]
    shown = [name for name in (f"val_{score}", f"test_{score}") if name in results]
    return ", ".join(f"{name.replace('_', ' ')} {as_text(name, results[name])}" for name in shown)
