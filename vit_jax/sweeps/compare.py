"""Compares groups of runs, with confidence intervals.

Only the runs' records are read, and no model is loaded.
"""

import dataclasses
import itertools
import math
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vit_jax.config.keys import Key, flatten, keys_of
from vit_jax.messages import InputError, listed, say
from vit_jax.sweeps.intervals import ALPHA, best_of_interval, seeds_needed, verdict
from vit_jax.workdir import runs
from vit_jax.workdir.code import Hashes
from vit_jax.workdir.metadata import METADATA_FILE, Metadata, read_json
from vit_jax.workdir.same_run import setting
from vit_jax.workdir.training_code import training_changes, training_files

SWEEP_FILE = "sweep.json"
Row = dict[str, Any]  # What `compare --json` prints for a group.


@dataclasses.dataclass(frozen=True)
class Trial:
    """The records of one run."""

    folder: Path
    metadata: Metadata
    config: dict[str, Any]  # By dotted key.
    results: dict[str, Any] | None  # None until the run has finished.
    diverged: bool
    varied: tuple[str, ...] = ()  # The keys that the run's sweep varies.

    @property
    def first_config(self) -> dict[str, Any]:
        """Returns the config that the run began with, before any --extend."""
        return self.config | self.metadata.first_length

    @classmethod
    def read(cls, folder: Path, varied: Iterable[str] = ()) -> "Trial":
        metadata = Metadata.read(folder)
        file = folder / runs.RESULTS_FILE
        if not metadata.config:
            raise InputError(f"{folder} holds an imported model, which has no run to compare.")
        config = flatten(metadata.as_config())
        results = read_json(file) if file.is_file() else None
        diverged = (folder / runs.DIVERGED_FILE).is_file()
        return cls(folder, metadata, config, results, diverged, tuple(varied))


def is_run(folder: Path) -> bool:
    return (folder / METADATA_FILE).is_file()


def varied_in(sweep: Path) -> dict[str, list[Any]]:
    """Returns each varied key's values, in the order in which they were first asked for."""
    file = sweep / SWEEP_FILE
    stored = read_json(file).get("vary", {}) if file.is_file() else {}
    return {key: [tuple(x) if isinstance(x, list) else x for x in stored[key]] for key in stored}


def trials_in(sweep: Path) -> list[Trial]:
    """Reads a folder's runs in the order of the sweep's values, so that the baseline is first."""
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
        trials = [Trial.read(folder)] if is_run(folder) else trials_in(folder)
        if not trials:
            raise InputError(f"{folder} holds no run. Name the --workdir of a run or of a sweep.")
        found |= {trial.folder: found.get(trial.folder, trial) for trial in trials}
    return list(found.values())


# Runs that differ only in their seed are a group. Each group is compared with the first.


MANY = 3  # From so many comparisons on, a note warns that some verdicts are chance.
_COSTS = ("images_per_second", "parameters", "seconds", "step", "step_seconds", "tflop")
_BOOKKEEPING = ("seed", "train.log_every", "train.checkpoint_every")
# The keys that name files, each with the name of its content's fingerprint in the metadata.
_FILES = {
    "data.source": "train data",
    "init_from": "init_from's weights",
    "teacher": "teacher's weights",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    metric: str
    maximize: bool
    rows: list[Row]
    notes: list[str]

    @property
    def best(self) -> Row:
        scored = [row for row in self.rows if row["mean"] is not None]
        return (max if self.maximize else min)(scored, key=lambda row: row["mean"])


def compare(
    *folders: str | Path, metric: str | None = None, best_of: str | Sequence[str] = ()
) -> list[Row]:
    """Compares the runs in these workdirs and sweeps, and returns what `compare --json` prints.

    Runs that differ only in their seed are a group. Each group has a row, and the baseline's comes
    first. Groups that differ only in the keys `best_of` are an arm, which has only the row of its
    best group.
    """
    names = [
        name for each in folders for name in (each if isinstance(each, list | tuple) else [each])
    ]
    comparison = compare_trials(find_trials(names), metric, best_of)
    for note in comparison.notes:
        say(f"Note: {note}")
    return comparison.rows


def compare_trials(
    trials: list[Trial], metric: str | None = None, best_of: str | Sequence[str] = ()
) -> Comparison:
    notes = []
    if waiting := [t.folder for t in trials if t.results is None and not t.diverged]:
        notes.append(f"These runs have not finished, and are left out:{listed(waiting, 5)}")
    ended = [trial for trial in trials if trial.folder not in waiting]
    metric, maximize = _metric([trial for trial in ended if trial.results], metric)
    varied = {key for trial in trials for key in trial.varied}

    by_seed: dict[str, dict[int, Trial]] = {}
    for trial in ended:
        seeds = by_seed.setdefault(_identity(trial, varied), {})
        twin = seeds.setdefault(trial.config["seed"], trial)
        if twin is not trial:
            notes.append(
                f"{trial.folder} repeats {twin.folder} with the same seed, and is left out."
            )
    groups = [list(seeds.values()) for seeds in by_seed.values()]
    keys = _differing([group[0] for group in groups], varied)
    tuned = _tuned_keys(best_of, keys, metric)
    arms: dict[str, list[list[Trial]]] = {}
    for group in groups:
        arms.setdefault(_identity(group[0], varied, tuned), []).append(group)
    baseline = next(iter(arms.values()))
    rows = [_row(arm, baseline, keys, tuned, metric, maximize) for arm in arms.values()]
    comparison = Comparison(metric, maximize, rows, notes)
    notes += _cautions(comparison)
    return comparison


def _tuned_keys(best_of: str | Sequence[str], differing: list[str], metric: str) -> list[str]:
    names = ",".join([best_of] if isinstance(best_of, str) else best_of).split(",")
    keys = [name.strip().removeprefix("config.") for name in names if name.strip()]
    if wrong := [key for key in keys if key not in differing or key in _FILES]:
        offered = [key for key in differing if key not in _FILES]
        raise InputError(
            f"--best-of={wrong[0]} is not a setting in which these runs differ. "
            + (f"Choose from:{listed(offered, 50)}" if offered else "Sweep it first, with --vary.")
        )
    if keys and metric.startswith("test_"):
        raise InputError(
            f"--best-of would choose by {metric}, which would make the winner's score too high. "
            "Choose by a val split: train with --config.data.score_test=false, as a sweep does."
        )
    return keys


def _metric(finished: list[Trial], asked: str | None) -> tuple[str, bool]:
    """Returns the result to compare by, and whether more of it is better."""
    if not finished:
        raise InputError("None of these runs has finished, so there is nothing to compare.")
    main, maximize = finished[0].metadata.main_score
    _require_alike(finished, asked or main)
    results = [trial.results or {} for trial in finished]
    shared = [n for n in results[0] if all(type(each.get(n)) in (int, float) for each in results)]
    # Wall time includes compiling, which the first trial of a sweep does for all the others.
    name = "step_seconds" if asked == "seconds" and "step_seconds" in shared else asked or main
    metric = next((n for n in (name, f"val_{name}", f"test_{name}") if n in shared), None)
    if not metric:
        raise InputError(
            f"Not every run has a {name} on one split. Choose a --metric from:{listed(shared, 50)}"
        )
    if metric.partition("_")[2] != main:
        maximize = not re.search("loss|error|seconds|tflop|parameters|(^|_)r?m[as]e($|_)", metric)
    return metric, maximize


def _require_alike(finished: list[Trial], metric: str) -> None:
    """Refuses runs whose tasks mean different things by the metric. Costs always compare."""
    if metric in _COSTS:
        return
    is_loss = metric.rpartition("_")[2] == "loss"
    kinds = {t.metadata.task if is_loss else t.metadata.main_score: t for t in finished}
    if len(kinds) > 1:
        about = [
            f"{t.folder}: {t.metadata.task}, scored by {t.metadata.main_score[0]}"
            for t in kinds.values()
        ]
        raise InputError(
            f"These runs have different tasks, so their {metric} cannot be compared. Compare each "
            f"task's runs by themselves:{listed(about)}"
        )


def _settings(trial: Trial, varied: set[str]) -> dict[str, Any]:
    """Returns the config keys that decide a run's result, without its seed and its files' paths."""
    settings = {
        key: value if key in varied else setting(key, value)
        for key, value in trial.config.items()
        if key in varied or key not in _BOOKKEEPING
    }
    module_was_given = not any(key.startswith("model.") for key in trial.metadata.config)
    if module_was_given:
        spec = trial.metadata.model
        settings["module"] = spec.get("description") or _described(spec)
    settings["extended at"] = [each["at_step"] for each in trial.metadata.extensions] or None
    return {key: value for key, value in settings.items() if value is not None}


def _described(spec: Any) -> str:
    if not isinstance(spec, dict):
        return repr(spec)
    (_, name), *fields = spec.items()
    return f"{name}({', '.join(f'{key}={_described(value)}' for key, value in fields)})"


def _code(trial: Trial) -> list[Hashes]:
    """Returns each version of the code that trained a run, with only the files that count."""
    versions = (training_files(entry["files"]) for entry in trial.metadata.code)
    return [next(same) for _, same in itertools.groupby(versions, _content)]


def _content(files: Hashes) -> list[str]:
    """Identifies code by what its files hold, wherever they lie."""
    return sorted(set(files.values()))


def _identity(trial: Trial, varied: set[str], apart_from: Sequence[str] = ()) -> str:
    settings = {key: x for key, x in _settings(trial, varied).items() if key not in apart_from}
    code = [_content(files) for files in _code(trial)]
    return repr([sorted(settings.items()), sorted(trial.metadata.inputs.items()), code])


def _differing(firsts: list[Trial], varied: set[str]) -> list[str]:
    """Lists the keys in which the groups differ, given one run of each."""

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
    arm: list[list[Trial]],
    first_arm: list[list[Trial]],
    keys: list[str],
    tuned: list[str],
    metric: str,
    maximize: bool,
) -> Row:
    """Compares an arm's best group with the first arm's. Without `tuned`, an arm is one group."""

    def scores(group: list[Trial]) -> list[float]:
        return [trial.results[metric] for trial in group if trial.results]

    def merit(group: list[Trial]) -> float:
        found = scores(group)
        return statistics.fmean(found) * (1 if maximize else -1) if found else -math.inf

    def shown(trial: Trial) -> dict[str, Any]:
        settings = _settings(trial, set()) | trial.config
        values = {key: settings.get(key) for key in keys}
        return {key: list(x) if isinstance(x, tuple) else x for key, x in values.items()}

    group = max(arm, key=merit)
    baseline = max(first_arm, key=merit)
    values = scores(group)
    base = scores(baseline)
    first = group[0]
    is_baseline = arm is first_arm
    costs = [t.results["tflop"] for t in group if t.results and "tflop" in t.results]
    ours = [found for found in map(scores, arm) if found]
    theirs = [found for found in map(scores, first_arm) if found]
    is_compared = ours and theirs and not is_baseline
    interval = best_of_interval(ours, theirs, maximize) if is_compared else None
    split = f"{metric.partition('_')[0]} data"
    same_data = first.metadata.inputs.get(split) == baseline[0].metadata.inputs.get(split)
    found = verdict(interval if same_data else None, maximize)

    more: Row = {}
    if interval and same_data and found == "unclear":
        needed = seeds_needed(values, base, ALPHA / max(len(ours), len(theirs)))
        more["more_seeds"] = needed and max(needed - min(len(values), len(base)), 1)
    if tuned:
        cells = [{"settings": shown(each[0])} for each in arm]
        more["tried"] = len(arm)
        more["edges"] = _edges(cells[arm.index(group)], cells, tuned, is_range=True)
    # The runs that survived flatter a group in which others diverged.
    winners = {"better": group, "worse": baseline}.get(found, [])
    if any(trial.diverged for trial in winners):
        found = "unclear"
    difference = statistics.fmean(values) - statistics.fmean(base) if values and base else None
    return {
        "settings": shown(first),
        "code": _changed_files(first, baseline[0]),
        "metric": metric,
        "runs": len(values),
        "diverged": len(group) - len(values),
        "mean": statistics.fmean(values) if values else None,
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "tflop": statistics.fmean(costs) if costs else None,
        "difference": difference,
        "interval": interval,
        "verdict": "baseline" if is_baseline else found,
        "same_data": same_data,
        "values": values,
        "seeds": [trial.config["seed"] for trial in group if trial.results],
        "workdirs": [str(trial.folder) for trial in group],
    } | more


def _changed_files(trial: Trial, baseline: Trial) -> list[str]:
    now = _code(trial)
    before = _code(baseline)
    if not now or not before:
        return ["not recorded"] if now or before else []
    if list(map(_content, now)) == list(map(_content, before)):
        return []
    pairs = itertools.product(before, now)
    return sorted({name for old, new in pairs for name in training_changes(old, new)})


def _cautions(comparison: Comparison) -> Iterator[str]:
    rows = comparison.rows
    if not all(row["same_data"] for row in rows):
        yield "Some runs were scored on different data from the baseline's, and get no verdict."
    if len(rows) > 1 and any(row["runs"] == 1 for row in rows):
        yield "One seed gives no verdict. Run two or more; five is a good start."
    elif any(row.get("tried") and not row["interval"] and row["runs"] for row in rows[1:]):
        yield (
            "For a verdict, every setting needs two finished seeds, whose scores are not all equal."
        )
    if diverged := sum(row["diverged"] for row in rows):
        yield f"{diverged} run(s) diverged. They are not in the means."
    count = sum(row["interval"] is not None for row in rows)
    if count >= MANY:
        yield (
            f"With {count} comparisons, chance alone gives a verdict to about {0.05 * count:.2g}. "
            "Confirm a winner with new seeds."
        )
    if comparison.metric.startswith("test_") and len(rows) > 1:
        yield (
            "These scores are on the test split. To choose settings, compare on val, by training "
            "with data.score_test=false."
        )
    if any("edges" in row for row in rows):
        edges = [(f" of row {n}", row, row["edges"]) for n, row in enumerate(rows, 1)]
    else:
        edges = [("", comparison.best, _edges(comparison.best, rows, comparison.best["settings"]))]
    for whose, row, found in edges:
        for key, way in found.items():
            yield (
                f"The best {key}{whose}, {row['settings'][key]}, is at the edge of the range that "
                f"was tried. Try a {way} one."
            )


def _edges(
    best: Row, rows: list[Row], keys: Iterable[str], *, is_range: bool = False
) -> dict[str, str]:
    """Returns the keys whose best value may lie beyond those of these rows, and in which way."""
    found: dict[str, str] = {}
    for key in keys:
        value = best["settings"][key]
        limits = keys_of("classification").get(key, Key(0))
        tried = {row["settings"][key] for row in rows if type(row["settings"][key]) in (int, float)}
        # Two whole numbers are more often a choice than a range.
        enough = is_range or len(tried) >= (2 if isinstance(value, float) else 3)
        if enough and value and value in tried:
            ends = {"larger": (max(tried), math.inf), "smaller": (min(tried), -math.inf)}
            ways = [
                way
                for way, (end, beyond) in ends.items()
                if value == end and limits.accepts(math.nextafter(value, beyond))
            ]
            if ways:
                found[key] = " or ".join(ways)
    return found
