"""A sweep: every combination of some values, with several seeds, each as an ordinary workdir."""

import collections
import datetime
import functools
import itertools
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from vit_jax.cache import digest
from vit_jax.config import load_config, resolve
from vit_jax.config.builders import resolved_for_run
from vit_jax.config.combinations import check_combinations
from vit_jax.config.keys import flatten
from vit_jax.messages import InputError, RunError, cannot_write, say
from vit_jax.runtime import hosts, startup
from vit_jax.sweeps.compare import (
    SWEEP_FILE,
    Comparison,
    compare_trials,
    is_run,
    trials_in,
    varied_in,
)
from vit_jax.sweeps.trial import Planned, run_trial
from vit_jax.training import resuming, run
from vit_jax.training.build import prepare
from vit_jax.training.experiment import Permissions
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.variants import with_config
from vit_jax.workdir import runs
from vit_jax.workdir.metadata import read_json, write_json
from vit_jax.workdir.same_run import setting

MAX_TRIALS = 10_000


def plan_trials(
    config: ConfigDict | str | Path,
    overrides: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    seeds: int,
    sweep: Path,
) -> list[Planned]:
    _check_request(overrides, vary, seeds)
    found = sorted(trials_in(sweep), key=lambda trial: not trial.metadata.extensions)
    # An extended trial is found by its first length and by its new one, unless another trial was
    # planned at that length.
    existing = {_identity(t.config, vary): t for t in found}
    existing |= {_identity(t.first_config, vary): t for t in found}
    labels = _labels(vary, varied_in(sweep))
    planned: dict[Path, Planned] = {}
    for values in itertools.product(*vary.values()):
        chosen = dict(zip(vary, values, strict=True))
        changes = {"data.score_test": False} | dict(overrides) | chosen
        try:
            read = load_config if isinstance(config, str | Path) else resolve
            base = resolved_for_run(read(config, changes), None)
            check_combinations(base, own_module=False)
        except InputError as error:
            trial = ", ".join(f"{key}={value}" for key, value in chosen.items())
            raise InputError(
                f"No trial was started. With {trial or 'this config'}: {error}"
            ) from error
        for seed in range(base.seed, base.seed + seeds):
            each = resolve(base, {"seed": seed})
            identity = _identity(flatten(each), vary)
            stored = existing.get(identity)
            folder = stored.folder if stored else sweep / _name(each, labels)
            if stored and stored.metadata.extensions:
                extended = {key: stored.config[key] for key in stored.metadata.first_length}
                each = resolve(each, extended)
            varied = {key: base[key] for key in vary}
            planned[folder] = Planned(each, folder, varied)
    trials = list(planned.values())
    programs = list(dict.fromkeys(trial.program for trial in trials))
    return sorted(trials, key=lambda trial: programs.index(trial.program))


def record_values(sweep: Path, trials: list[Planned], keys: Sequence[str]) -> None:
    """Adds to `sweep.json`, whose first values are the baseline for `compare`."""
    vary = varied_in(sweep)
    for key in keys:
        vary[key] = list(dict.fromkeys([*vary.get(key, ()), *(t.varied[key] for t in trials)]))
    sweep.mkdir(parents=True, exist_ok=True)
    write_json(sweep / SWEEP_FILE, {"vary": vary})


def _check_request(
    overrides: Mapping[str, Any], vary: Mapping[str, Sequence[Any]], seeds: int
) -> None:
    count = seeds
    for key, values in vary.items():
        if key == "seed":
            raise InputError("To vary the seed, give --seeds=N. They count from the config's seed.")
        if key in overrides or isinstance(values, str) or not len(values):
            raise InputError(f"Give {key} once, with a list of values: --vary={key}=V1,V2.")
        count *= len(values)
    if not 1 <= count <= MAX_TRIALS:
        raise InputError(
            f"This sweep has {count:,} trials. A sweep must have from 1 to {MAX_TRIALS:,}."
        )


def _identity(config: dict[str, Any], varied: Mapping[str, Any]) -> str:
    settings = {k: v if k in varied else setting(k, v) for k, v in config.items()}
    return repr(sorted(settings.items()))


def _labels(varied: Iterable[str], varied_before: Iterable[str]) -> dict[str, str]:
    """Names each key by its last part, or in full if the folder has a sweep of another like it."""
    short = {key: key.rpartition(".")[2] for key in (*varied_before, *varied)}
    uses = collections.Counter(short.values())
    return {key: short[key] if uses[short[key]] == 1 else key for key in varied}


def _name(config: ConfigDict, labels: Mapping[str, str]) -> str:
    """Names a trial's folder: readably where the values allow it, and uniquely in any case."""
    parts = [f"{label}={config[key]}" for key, label in labels.items()]
    name = ",".join(re.sub(r"=.*/", "=", part) for part in parts)
    plain = re.sub(r"[^\w.=,+-]+", "_", name)[:120]
    suffix = "" if plain == ",".join(parts) else f"-{digest(parts)[:6]}"
    return f"{plain}{suffix}{(',' if parts else '')}seed={config.seed}"


# Runs every trial of a sweep that has not ended, each as an ordinary workdir.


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

    `vary` maps each config key to the values to try, and `overrides` sets keys for every trial. The
    test split stays unseen, unless `overrides` has `{"data.score_test": True}`. The other arguments
    are the command's flags of those names.
    """
    permissions = Permissions.of(code, allow_changed_code)
    folder = runs.as_workdir(workdir)
    trials = plan_trials(config, overrides or {}, vary or {}, seeds, folder)
    comparison = run_trials(trials, folder, list(vary or {}), shard, slurm, permissions)
    for note in comparison.notes if comparison else ():
        say(f"Note: {note}")
    return comparison.rows if comparison else []


def run_trials(
    trials: list[Planned],
    folder: Path,
    keys: list[str],
    shard: tuple[int, int],
    slurm: Mapping[str, Any] | None,
    permissions: Permissions,
) -> Comparison | None:
    """Runs the trials that have not ended, and compares all that have, if there are any."""
    if is_run(folder):
        raise InputError(f"{folder} holds a single run. Give the sweep another --workdir.")
    if (folder / SWEEP_FILE).exists() and "vary" not in read_json(folder / SWEEP_FILE):
        raise InputError(f"{folder} has another program's {SWEEP_FILE}. Choose another --workdir.")
    index, num_shards = shard
    if num_shards < 1 or not 0 <= index <= num_shards:
        raise InputError(f"--shard={index}/{num_shards} must be I/N, with I from 1 to N.")
    if trials[0].config.runtime.coordinator:
        if slurm is not None:
            raise InputError(
                "Leave out runtime.coordinator. With --slurm, give nodes or tasks_per_node."
            )
        trials = _as_on_primary(trials)
    last = None
    retried = []
    for trial, last in _experiments(trials, permissions):
        if hosts.on_primary(functools.partial(_is_to_be_retried, trial, last)):
            retried.append(trial)
    mine = trials[(index - 1) % num_shards :: num_shards]

    def begin() -> list[bool]:
        try:
            record_values(folder, trials, keys)
            for trial in filter(mine.__contains__, retried):
                _set_aside(trial.folder)
        except OSError as error:
            raise cannot_write(folder, error, "--workdir") from error
        return [not trial.ended for trial in mine]

    waiting = list(itertools.compress(mine, hosts.on_primary(begin)))
    say(f"{len(mine)} trial(s), of which {len(waiting)} are still to run.")
    if slurm is not None:
        from vit_jax.sweeps.slurm import run_on_slurm

        run_on_slurm(waiting, folder, slurm, permissions)
    else:
        is_one_program = trials[0].program == trials[-1].program  # Then its experiment is reused.
        _run_here(waiting, permissions, last if is_one_program else None)
    if not hosts.is_primary():
        return None
    found = trials_in(folder)
    if mine and not any(trial.results for trial in found):
        raise RunError("Every trial diverged. Try a lower optimizer.learning_rate.")
    return compare_trials(found) if any(trial.results for trial in found) else None


def _as_on_primary(trials: list[Planned]) -> list[Planned]:
    """Joins the processes that share each trial, and follows the first's plan."""
    startup.start(trials[0].config.runtime)
    plan = hosts.on_primary(lambda: [(x.config.to_dict(), x.folder.name) for x in trials])
    sweep = trials[0].folder.parent
    others = [Planned(resolve(config), sweep / name) for config, name in plan]
    return trials if hosts.is_primary() else others


def _is_to_be_retried(trial: Planned, experiment: PreparedExperiment) -> bool:
    """Says whether a trial diverged with other code. If not, its folder must hold this very run."""
    if resuming.may_have_been_fixed(experiment, trial.folder):
        return True
    run.check(experiment, run.Request(trial.folder))
    return False


def _set_aside(workdir: Path) -> None:
    """Moves a diverged trial's files away, so that it starts afresh with the corrected code."""
    home = workdir.parent / DIVERGED_FOLDER
    home.mkdir(exist_ok=True)
    kept = workdir.rename(Path(tempfile.mkdtemp(prefix="", dir=home), workdir.name))
    say(
        f"{workdir.name} diverged with other code or data, and starts again. Its old files are now "
        f"in {kept}."
    )


def _experiments(
    trials: list[Planned], permissions: Permissions, ready: PreparedExperiment | None = None
) -> Iterator[tuple[Planned, PreparedExperiment]]:
    """Prepares the trials' experiments one at a time, since each holds its data in memory."""
    for _, group in itertools.groupby(trials, lambda trial: trial.program):
        experiment = ready
        ready = None
        for trial in group:
            experiment = experiment or prepare(trial.config, None, permissions, trial.folder)
            yield trial, with_config(experiment, trial.config)


def _run_here(
    trials: list[Planned], permissions: Permissions, ready: PreparedExperiment | None
) -> None:
    started = time.perf_counter()
    for done, (trial, experiment) in enumerate(_experiments(trials, permissions, ready), start=1):
        say(f"Trial {done}/{len(trials)}: {trial.folder.name}")
        outcome = run_trial(trial, experiment)
        left = round((time.perf_counter() - started) / done * (len(trials) - done))
        say(f"  {outcome}." + (f" About {datetime.timedelta(seconds=left)} left." if left else ""))
