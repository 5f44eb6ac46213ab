"""The `report` command."""

import argparse

from vit_jax.cli.files import check_suffix, write_output
from vit_jax.viz.report import render_report


def run(arguments: argparse.Namespace) -> None:
    check_suffix(arguments.out, "html", "htm")
    write_output(arguments.out, render_report(arguments.workdirs).encode(errors="backslashreplace"))
