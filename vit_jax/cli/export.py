"""The `export` command."""

import argparse

from vit_jax.cli.models import named_model
from vit_jax.export import export
from vit_jax.files import local_path
from vit_jax.messages import say
from vit_jax.workdir.exported import WEIGHTS_FILE


def run(arguments: argparse.Namespace) -> None:
    out = local_path(arguments.out, "--out")
    checked = export(named_model(arguments), arguments.format, out)
    if out.is_dir() and out.suffix.lower() in (".safetensors", ".onnx"):
        say(f"Note: {arguments.out} is a folder. The weights are its {WEIGHTS_FILE}.")
    print(f"Wrote {arguments.out}, and {checked}.")
