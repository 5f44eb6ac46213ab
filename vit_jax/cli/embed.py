"""The `embed` command."""

import argparse
import io

import numpy as np

from vit_jax.cli.files import check_suffix, write_output
from vit_jax.cli.models import named_classifier
from vit_jax.curation.pictures import embed_paths
from vit_jax.messages import printable, say


def run(arguments: argparse.Namespace) -> int:
    """A bad file is reported and the others are written. The status is then 2."""
    check_suffix(arguments.out, "npz")
    split, features, problems = embed_paths(named_classifier(arguments, "embed"), arguments.paths)
    for problem in problems:
        say(printable(f"Error: {problem}."))
    np.savez(file := io.BytesIO(), paths=np.array(split.examples.names, str), features=features)
    write_output(arguments.out, file.getvalue())
    return 2 if problems else 0
