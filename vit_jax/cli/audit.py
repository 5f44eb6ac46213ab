"""The `audit` command."""

import argparse
import json

from vit_jax.cli.arguments import load_options_of, table_options_of
from vit_jax.cli.outputs import PAGE, Output
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.labelling.audit import audit_source
from vit_jax.messages import listed, printable, say
from vit_jax.viz.pages import describe, render_audit, sections


def run_audit(arguments: argparse.Namespace) -> None:
    output = Output.checked(arguments.out, "audit", PAGE) if arguments.out else None
    table = TableOptions(**table_options_of(arguments))
    audit = audit_source(arguments.source, arguments.model, load_options_of(arguments), table)
    read = f"{len(audit.images):,} images were read, and compared in {audit.precision}."
    (say if arguments.json else print)(read)
    for _, heading, found in sections(audit):
        (say if arguments.json else print)(heading)
        for each in found:
            line = printable(f"  {each['score']:5.2f}  {each['path']}: {describe(each)}")
            print(json.dumps(each) if arguments.json else line)
    if problems := list(map(": ".join, audit.unreadable.items())):
        (say if arguments.json else print)(f"Files that cannot be read:{listed(problems, 50)}")
    if output:
        output.write_page(render_audit(arguments.source, audit))
        say(f"Wrote {arguments.out}")
