"""The `compare` command, which reads only records, and so needs no JAX."""

import argparse
import json

from vit_jax.messages import say
from vit_jax.sweeps.compare import Comparison, compare_trials, find_trials
from vit_jax.sweeps.tables import as_csv, as_latex, as_table


def run_compare(arguments: argparse.Namespace) -> None:
    trials = find_trials(arguments.folders)
    show(compare_trials(trials, arguments.metric, arguments.best_of), arguments.form)


def show(comparison: Comparison, form: str | None) -> None:
    """Prints a comparison. With --json, --csv or --latex, its notes go to standard error."""
    if form == "json":
        print("\n".join(map(json.dumps, comparison.rows)), flush=True)
    else:
        print({"csv": as_csv, "latex": as_latex, None: as_table}[form](comparison), flush=True)
    for note in comparison.notes:
        (say if form else print)(f"Note: {note}")
