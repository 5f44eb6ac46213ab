"""The `export` command."""

import argparse
from pathlib import Path

from vit_jax.cli.models import named_model
from vit_jax.export import export


def run(arguments: argparse.Namespace) -> None:
    checked = export(named_model(arguments), arguments.format, Path(arguments.out).expanduser())
    print(f"Wrote {arguments.out}, and {checked}.")
