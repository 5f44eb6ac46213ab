"""The `explain` command."""

import argparse
import io
import os

from vit_jax.cli.files import check_suffix, write_output
from vit_jax.cli.models import named_model
from vit_jax.inference import Classifier
from vit_jax.inference.inputs import fitted
from vit_jax.messages import InputError
from vit_jax.viz.drawing import plain_text
from vit_jax.viz.explain import explain_image, explain_sentence


def run(arguments: argparse.Namespace) -> None:
    form = check_suffix(arguments.out, "png", "jpg", "svg", "pdf")
    files = [os.path.expanduser(name) for name in (arguments.image, arguments.out)]
    if all(map(os.path.exists, files)) and os.path.samefile(*files):
        raise InputError(f"--out={arguments.out} would overwrite the picture. Choose another name.")
    model, chosen = named_model(arguments), (arguments.layer, arguments.head)
    with plain_text():
        if isinstance(model, Classifier):
            figure = explain_image(
                model, fitted(arguments.image, model.preprocessing), *chosen, arguments.label
            )
        elif arguments.label is None:
            figure = explain_sentence(model, arguments.image, *chosen)
        else:
            raise InputError("--label is for image models. Leave it out for a sentence.")
        figure.savefig(drawn := io.BytesIO(), format=form)
    write_output(arguments.out, drawn.getvalue())
