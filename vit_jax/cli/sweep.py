"""The commands `sweep` and `compare`."""

import argparse
import json
import re
from typing import Any

from vit_jax.cli.arguments import load_options_of
from vit_jax.messages import InputError, say
from vit_jax.sweeps.compare import Comparison, compare_trials, find_trials
from vit_jax.sweeps.sweep import plan_trials, run_trials
from vit_jax.sweeps.tables import as_csv, as_latex, as_table
from vit_jax.workdir import runs


def run_sweep(arguments: argparse.Namespace) -> None:
    vary: dict[str, list[str]] = {}
    for text in arguments.vary:
        key, equals, values = text.removeprefix("config.").partition("=")
        if not equals:
            raise InputError(f"--vary={text} needs values. Write --vary=KEY=V1,V2.")
        vary.setdefault(key, []).extend(_split(values))
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", arguments.shard)):
        raise InputError(f"--shard={arguments.shard} must be I/N, as in 1/4.")
    slurm = None if arguments.slurm is None else _slurm_options(arguments.slurm)
    folder, part = runs.as_workdir(arguments.workdir), (int(shard[1]), int(shard[2]))
    trials = plan_trials(arguments.config, arguments.overrides, vary, arguments.seeds, folder)
    if comparison := run_trials(
        trials, folder, list(vary), part, slurm, load_options_of(arguments)
    ):
        show(comparison, arguments.form)


def _split(text: str) -> list[str]:
    """Splits at the commas that are not within brackets, so that (32,64) is one value."""
    return [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", text)]


def _slurm_options(text: str) -> dict[str, Any]:
    """A comma starts a new pair only before a name, since Slurm's own lists have commas too."""
    options: dict[str, Any] = {}
    for pair in filter(None, re.split(r",\s*(?=\w+=|$)", text)):
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(
                f"--slurm takes NAME=VALUE pairs, as in timeout_min=600, and not {pair}."
            )
        number = float(value) if re.fullmatch(r"\d+\.\d+", value) and name == "mem_gb" else value
        truth = {"true": True, "false": False}.get(value.lower(), number)
        options[name] = int(value) if value.isdecimal() else truth
    return options


# The `compare` command.


def run_compare(arguments: argparse.Namespace) -> None:
    trials = find_trials(arguments.folders)
    show(compare_trials(trials, arguments.metric, arguments.best_of), arguments.form)


def show(comparison: Comparison, form: str | None) -> None:
    """Beside anything but the plain table, the notes go to stderr."""
    if form == "json":
        print("\n".join(map(json.dumps, comparison.rows)), flush=True)
    else:
        print({"csv": as_csv, "latex": as_latex, None: as_table}[form](comparison), flush=True)
    for note in comparison.notes:
        (say if form else print)(f"Note: {note}")
