"""The `audit` command."""

import argparse
import json

from vit_jax.cli.files import check_suffix, write_output
from vit_jax.cli.models import trust_in
from vit_jax.curation.audit import run_audit
from vit_jax.messages import printable, say
from vit_jax.viz.audit import KINDS, describe, render_audit


def run(arguments: argparse.Namespace) -> None:
    if arguments.out:
        check_suffix(arguments.out, "html", "htm")
    audit = run_audit(arguments.source, arguments.model, trust_in(arguments))
    for kind, (title, _) in KINDS.items():
        found = [each for each in audit.findings if each["kind"] == kind]
        (say if arguments.json else print)(f"{title}: {len(found):,} of {len(audit.pictures):,}")
        for each in found:
            line = printable(f"  {each['score']:5.2f}  {each['path']}: {describe(each)}")
            print(json.dumps(each) if arguments.json else line)
    if arguments.out:
        page = render_audit(arguments.source, audit)
        write_output(arguments.out, page.encode(errors="backslashreplace"), say)
