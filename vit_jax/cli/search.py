"""The `search` command."""

import argparse
import json

from vit_jax.cli.models import named_classifier
from vit_jax.curation.search import search
from vit_jax.messages import printable


def run(arguments: argparse.Namespace) -> None:
    model, options = named_classifier(arguments, "search"), {"top_k": arguments.top_k}
    for found in search(
        model, arguments.folder, like=arguments.like, text=arguments.text, **options
    ):
        print(
            json.dumps(found)
            if arguments.json
            else f"{found['score']:6.3f}  {printable(found['path'])}"
        )
