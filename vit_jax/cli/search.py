"""The `search` command."""

import argparse
import json

from vit_jax.cli.models import named_classifier
from vit_jax.curation.search import search
from vit_jax.messages import printable


def run(arguments: argparse.Namespace) -> None:
    model = named_classifier(arguments, "search")
    like, text, top_k = arguments.like, arguments.text, arguments.top_k
    for found in search(model, arguments.folder, like=like, text=text, top_k=top_k):
        line = f"{found['score']:6.3f}  {printable(found['path'])}"
        print(json.dumps(found) if arguments.json else line)
