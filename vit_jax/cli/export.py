"""The `export` command."""

import argparse
from pathlib import Path

from vit_jax.export import export
from vit_jax.inference import load


def run(arguments: argparse.Namespace) -> None:
    checked = export(load(arguments.model), arguments.format, Path(arguments.out).expanduser())
    print(f"Wrote {arguments.out}, and {checked}.")
