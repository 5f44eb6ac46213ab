"""The `explain` command."""

import argparse
import os
from typing import Any

from matplotlib.figure import Figure

from vit_jax import registry
from vit_jax.cli.arguments import named_model
from vit_jax.cli.outputs import FIGURE, PAGE, Output
from vit_jax.datasets.sources.folder import named_images
from vit_jax.inference import Classifier
from vit_jax.inference.inputs import fitted
from vit_jax.messages import InputError
from vit_jax.viz.explain import explain_image
from vit_jax.viz.figures import plain_text
from vit_jax.viz.tour.images import image_page

MAX_INPUTS = 24


def run_explain(arguments: argparse.Namespace) -> None:
    output = Output.checked(arguments.out, "explain", PAGE + FIGURE)
    is_page = output.suffix in PAGE
    model = named_model(arguments)
    if isinstance(model, Classifier):
        if model.is_segmenter:
            raise InputError(
                "explain does not take a segmenter. To see its masks, run predict with --out=DIR "
                "--overlay."
            )
        arguments.inputs = [path for path, _ in named_images(arguments.inputs)]
    inputs = arguments.inputs
    if len(inputs) > (MAX_INPUTS if is_page else 1):
        raise InputError(
            f"A figure shows one image or sentence, and a page (--out=FILE.html) up to "
            f"{MAX_INPUTS}. You gave {len(inputs)}. Put a sentence in quotes."
        )
    if arguments.label is not None and not isinstance(model, Classifier):
        raise InputError("--label is for image models. Leave it out for a sentence.")
    if is_page:
        output.write_page(_page(model, arguments))
    else:
        with plain_text():
            output.write_figure(_figure(model, arguments))
    print(f"Wrote {arguments.out}")


def _page(model: Any, arguments: argparse.Namespace) -> str:
    """Makes the HTML page, which names files without their paths, since it may be shared."""
    title = _last_part(arguments.model)
    if isinstance(model, Classifier):
        images = [(_last_part(x), fitted(x, model.preprocessing)) for x in arguments.inputs]
        return image_page(model, title, images, arguments.layer, arguments.head, arguments.label)
    sentence_page = registry.find(registry.EXPLAIN_PAGES[model.task.labels])
    return sentence_page(model, title, arguments.inputs, arguments.layer, arguments.head)


def _last_part(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def _figure(model: Any, arguments: argparse.Namespace) -> Figure:
    (given,) = arguments.inputs
    if isinstance(model, Classifier):
        image = fitted(given, model.preprocessing)
        return explain_image(model, image, arguments.layer, arguments.head, arguments.label)
    explain_sentence = registry.find(registry.EXPLAIN_FIGURES[model.task.labels])
    return explain_sentence(model, given, arguments.layer, arguments.head)
