"""Runs that differ only in their seed are a group. Each group is compared with the first."""

import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vit_jax.comparison.trials import Trial, find_trials
from vit_jax.comparison.welch import verdict, welch_interval
from vit_jax.config.defaults import CLASSIFICATION, COMMON, Key
from vit_jax.messages import InputError, listed, say
from vit_jax.workdir import runs
from vit_jax.workdir.code import training_files

MANY = 3
_BOOKKEEPING = ("seed", "rules", "train.log_every", "train.checkpoint_every")
_FILES = {
    "data.source": "train data",
    "init_from": "init_from's weights",
    "teacher": "teacher's weights",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    metric: str
    maximize: bool
    rows: list[dict[str, Any]]  # What `compare --json` prints.
    notes: list[str]

    @property
    def best(self) -> dict[str, Any]:
        scored = [row for row in self.rows if row["mean"] is not None]
        return (max if self.maximize else min)(scored, key=lambda row: row["mean"])


def compare(*folders: str | Path, metric: str | None = None) -> list[dict[str, Any]]:
    """A row for each group of runs in these workdirs and sweeps. The first is the baseline."""
    names = [
        name for each in folders for name in (each if isinstance(each, list | tuple) else [each])
    ]
    comparison = compare_trials(find_trials(names), metric)
    for note in comparison.notes:
        say(f"Note: {note}")
    return comparison.rows


def compare_trials(trials: list[Trial], metric: str | None = None) -> Comparison:
    notes = []
    if waiting := [t.folder for t in trials if t.results is None and not t.diverged]:
        notes.append(f"These have not finished, and are left out:{listed(waiting, 5)}")
    ended = [trial for trial in trials if trial.folder not in waiting]
    metric, maximize = _metric([trial for trial in ended if trial.results], metric)
    varied = {key for trial in trials for key in trial.varied}

    by_seed: dict[str, dict[int, Trial]] = {}
    for trial in ended:
        seeds = by_seed.setdefault(_identity(trial, varied), {})
        if (twin := seeds.setdefault(trial.config["seed"], trial)) is not trial:
            notes.append(f"{trial.folder} repeats {twin.folder}, seed and all, and is left out.")
    groups = [list(seeds.values()) for seeds in by_seed.values()]
    keys = _differing([group[0] for group in groups], varied)
    rows = [_row(group, groups[0], keys, metric, maximize) for group in groups]
    comparison = Comparison(metric, maximize, rows, notes)
    notes += _cautions(comparison)
    return comparison


def _metric(finished: list[Trial], asked: str | None) -> tuple[str, bool]:
    if not finished:
        raise InputError("None of these runs has finished, so there is nothing to compare.")
    main, maximize = finished[0].metadata.main_score
    results = [trial.results or {} for trial in finished]
    shared = [n for n in results[0] if all(type(each.get(n)) in (int, float) for each in results)]
    # Wall time includes compiling, which the first trial of a sweep does for all the others.
    name = "step_seconds" if asked == "seconds" and "step_seconds" in shared else asked or main
    if not (
        metric := next((n for n in (name, f"val_{name}", f"test_{name}") if n in shared), None)
    ):
        raise InputError(
            f"Not every run has a {name} on one split. Choose a --metric from:{listed(shared, 50)}"
        )
    if metric.partition("_")[2] != main:
        maximize = not re.search("loss|error|seconds|tflop|parameters|(^|_)r?m[as]e($|_)", metric)
    return metric, maximize


def _settings(trial: Trial, varied: set[str]) -> dict[str, Any]:
    """All that decides its result, but for its seed, its code and what its files hold."""
    settings = {
        key: value if key in varied else runs.setting(key, value)
        for key, value in trial.config.items()
        if key in varied or key not in _BOOKKEEPING
    }
    if not any(key.startswith("model.") for key in trial.metadata.config):  # It had a `module=`.
        settings["module"] = trial.metadata.model.get("description") or _described(
            trial.metadata.model
        )
    settings["extended at"] = [each["at_step"] for each in trial.metadata.extensions] or None
    return {key: value for key, value in settings.items() if value is not None}


def _described(spec: Any) -> str:
    if not isinstance(spec, dict):
        return repr(spec)
    (_, name), *fields = spec.items()
    return f"{name}({', '.join(f'{key}={_described(value)}' for key, value in fields)})"


def _code(trial: Trial) -> list[dict[str, str]]:
    """Each version that trained it, without the files that have no part in training."""
    versions = (training_files(entry["files"]) for entry in trial.metadata.code)
    return [files for files, _ in itertools.groupby(versions)]


def _identity(trial: Trial, varied: set[str]) -> str:
    parts = (_settings(trial, varied), trial.metadata.inputs, *_code(trial))
    return repr([sorted(part.items()) for part in parts])


def _differing(firsts: list[Trial], varied: set[str]) -> list[str]:
    def differ(values: Iterable[Any]) -> bool:
        return len(set(map(repr, values))) > 1

    each = [_settings(trial, varied) for trial in firsts]
    keys = [key for key in {k: 0 for s in each for k in s} if differ(s.get(key) for s in each)]
    for key, content in _FILES.items():  # A file's place matters only if its content differs.
        moved = differ(trial.config.get(key) for trial in firsts)
        if key not in keys and moved and differ(t.metadata.inputs.get(content) for t in firsts):
            keys.append(key)
    return keys


def _row(
    group: list[Trial], baseline: list[Trial], keys: list[str], metric: str, maximize: bool
) -> dict[str, Any]:
    values, base = ([t.results[metric] for t in each if t.results] for each in (group, baseline))
    first, is_baseline = group[0], group is baseline
    settings = _settings(first, set()) | first.config
    costs = [t.results["tflop"] for t in group if t.results and "tflop" in t.results]
    interval = None if is_baseline else welch_interval(values, base)
    split = f"{metric.partition('_')[0]} data"
    same_data = first.metadata.inputs.get(split) == baseline[0].metadata.inputs.get(split)
    found = verdict(interval if same_data else None, maximize)
    # The runs that survived flatter a group in which others diverged.
    if any(trial.diverged for trial in {"better": group, "worse": baseline}.get(found, [])):
        found = "unclear"
    return {
        "settings": {
            key: list(x) if isinstance(x := settings.get(key), tuple) else x for key in keys
        },
        "code": _changed_files(first, baseline[0]),
        "metric": metric,
        "runs": len(values),
        "diverged": len(group) - len(values),
        "mean": statistics.fmean(values) if values else None,
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "tflop": statistics.fmean(costs) if costs else None,
        "difference": statistics.fmean(values) - statistics.fmean(base)
        if values and base
        else None,
        "interval": interval,
        "verdict": "baseline" if is_baseline else found,
        "same_data": same_data,
        "values": values,
        "workdirs": [str(trial.folder) for trial in group],
    }


def _changed_files(trial: Trial, baseline: Trial) -> list[str]:
    now, before = _code(trial), _code(baseline)
    if not now or not before:
        return ["not recorded"] if now or before else []
    pairs = itertools.product(now, before) if now != before else ()
    return sorted({name for a, b in pairs for name in a | b if a.get(name) != b.get(name)})


def _cautions(comparison: Comparison) -> Iterator[str]:
    rows = comparison.rows
    if not all(row["same_data"] for row in rows):
        yield "Some runs were scored on different data from the baseline's, and get no verdict."
    if len(rows) > 1 and any(row["runs"] == 1 for row in rows):
        yield "One seed gives no verdict. Run two or more; five is a good start."
    if diverged := sum(row["diverged"] for row in rows):
        yield f"{diverged} run(s) diverged. They are not in the means."
    if (count := sum(row["interval"] is not None for row in rows)) >= MANY:
        yield (
            f"That is many comparisons: of {count}, chance alone gives a verdict to about "
            f"{0.05 * count:.2g}. Confirm a winner with new seeds."
        )
    if comparison.metric.startswith("test_") and len(rows) > 1:
        yield "This compares on test. To choose settings, compare on val: data.score_test=false."
    for key, value in comparison.best["settings"].items():
        tried = {row["settings"][key] for row in rows if type(row["settings"][key]) in (int, float)}
        enough = len(tried) >= (2 if isinstance(value, float) else 3)
        if enough and value and value in (min(tried), max(tried)):
            larger, limits = value == max(tried), (COMMON | CLASSIFICATION).get(key, Key(0))
            if limits.accepts(math.nextafter(value, math.inf if larger else -math.inf)):
                yield (
                    f"The best {key}, {value}, is at the edge of the range that was tried. Try a "
                    f"{'larger' if larger else 'smaller'} one."
                )
