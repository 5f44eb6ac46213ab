"""The `compare` command."""

import argparse
import json

from vit_jax.comparison.groups import Comparison, compare_trials
from vit_jax.comparison.table import as_table
from vit_jax.comparison.trials import find_trials
from vit_jax.messages import say


def run(arguments: argparse.Namespace) -> None:
    show(compare_trials(find_trials(arguments.folders), arguments.metric), arguments.json)


def show(comparison: Comparison, as_json: bool) -> None:
    print(
        "\n".join(map(json.dumps, comparison.rows)) if as_json else as_table(comparison), flush=True
    )
    for note in comparison.notes:
        (say if as_json else print)(f"Note: {note}")
