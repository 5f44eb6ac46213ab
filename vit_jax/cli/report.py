"""The `report` command."""

import argparse

from vit_jax.cli.arguments import load_options_of, table_options_of
from vit_jax.cli.outputs import PAGE, Output
from vit_jax.viz.report import render_report


def run_report(arguments: argparse.Namespace) -> None:
    output = Output.checked(arguments.out, "report", PAGE)
    table = table_options_of(arguments)
    page = render_report(
        arguments.workdirs, load_options_of(arguments), arguments.data or "", table
    )
    output.write_page(page)
    print(f"Wrote {arguments.out}")
