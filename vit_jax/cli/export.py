"""The `export` command."""

import argparse
from pathlib import Path

from vit_jax.cli.arguments import exact_model
from vit_jax.export import export
from vit_jax.export.card import card_path
from vit_jax.files import local_path
from vit_jax.inference.onnx_graph import weights_path
from vit_jax.messages import say
from vit_jax.workdir.metadata import WEIGHTS_FILE


def run_export(arguments: argparse.Namespace) -> None:
    out = local_path(arguments.out, "--out")
    model = exact_model(arguments)
    workdir = Path(arguments.model).expanduser()
    checked = export(
        model,
        arguments.format,
        out,
        workdir,
        arguments.precision,
        arguments.data,
        arguments.familiarity,
    )
    if arguments.format == "onnx" and weights_path(out).exists():
        say(
            f"The model's weights are in {weights_path(out)}. Keep the two files together, and do "
            "not rename them."
        )
    say(
        "The model card, with a snippet that runs the model, is "
        f"{card_path(arguments.format, out)}."
    )
    if arguments.format == "safetensors" and out.suffix.lower() in (".safetensors", ".onnx"):
        say(f"Note: {arguments.out} is a folder. The weights are its {WEIGHTS_FILE}.")
    print(f"Wrote {arguments.out}, and {checked}.")
