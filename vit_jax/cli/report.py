"""The `report` command."""

import argparse

from vit_jax.cli.files import check_suffix, write_output
from vit_jax.cli.models import trust_in
from vit_jax.viz.report import render_report


def run(arguments: argparse.Namespace) -> None:
    check_suffix(arguments.out, "html", "htm")
    page = render_report(arguments.workdirs, trust_in(arguments), arguments.data or "")
    write_output(arguments.out, page.encode(errors="backslashreplace"))
