"""The commands that write a page or a figure: `explain`, `report` and `audit`."""

import argparse
import io
import json
import os
from typing import Any

from vit_jax.cli.arguments import (
    check_suffix,
    exact_model,
    load_options_of,
    table_options_of,
    write_output,
)
from vit_jax.data.sources.folder import named_images
from vit_jax.data.sources.table import TableOptions
from vit_jax.inference import Classifier
from vit_jax.inference.audit import audit_source
from vit_jax.inference.inputs import fitted
from vit_jax.messages import InputError, listed, printable, say
from vit_jax.viz.explain import explain_image, explain_sentence
from vit_jax.viz.figures import plain_text
from vit_jax.viz.pages import describe, render_audit, sections
from vit_jax.viz.report import render_report
from vit_jax.viz.tour.images import image_page
from vit_jax.viz.tour.sentences import sentence_page

MAX_INPUTS = 24


def run_explain(arguments: argparse.Namespace) -> None:
    form = check_suffix(arguments.out, "html", "htm", "png", "jpg", "svg", "pdf")
    is_page = form.startswith("htm")
    model = exact_model(arguments)
    if isinstance(model, Classifier):
        if model.is_segmenter:
            raise InputError("To see a segmenter's answers, run predict with --out=DIR --overlay.")
        arguments.inputs = [path for path, _ in named_images(arguments.inputs)]
    inputs = arguments.inputs
    if len(inputs) > (MAX_INPUTS if is_page else 1):
        raise InputError(
            f"A figure shows one image or sentence, and a page (--out=FILE.html) up to "
            f"{MAX_INPUTS}. You gave {len(inputs)}. Put a sentence in quotes."
        )
    for name in inputs:
        files = [os.path.expanduser(each) for each in (name, arguments.out)]
        if all(map(os.path.exists, files)) and os.path.samefile(*files):
            raise InputError(
                f"--out={arguments.out} would overwrite the image. Choose another name."
            )
    if arguments.precision != "float32":
        say("Note: explain always runs the model in float32.")
    if arguments.label is not None and not isinstance(model, Classifier):
        raise InputError("--label is for image models. Leave it out for a sentence.")
    write_output(
        arguments.out, _page(model, arguments) if is_page else _figure(model, arguments, form)
    )


def _page(model: Any, arguments: argparse.Namespace) -> bytes:
    """Makes the HTML page. It may be given to others, so it names files without their paths."""
    chosen, title = (arguments.layer, arguments.head), _last_part(arguments.model)
    if isinstance(model, Classifier):
        images = [(_last_part(x), fitted(x, model.preprocessing)) for x in arguments.inputs]
        page = image_page(model, title, images, *chosen, arguments.label)
    else:
        page = sentence_page(model, title, arguments.inputs, *chosen)
    return page.encode(errors="backslashreplace")


def _last_part(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def _figure(model: Any, arguments: argparse.Namespace, form: str) -> bytes:
    chosen, (given,) = (arguments.layer, arguments.head), arguments.inputs
    with plain_text():
        if isinstance(model, Classifier):
            figure = explain_image(
                model, fitted(given, model.preprocessing), *chosen, arguments.label
            )
        else:
            figure = explain_sentence(model, given, *chosen)
        figure.savefig(drawn := io.BytesIO(), format=form)
    return drawn.getvalue()


# The `report` command.


def run_report(arguments: argparse.Namespace) -> None:
    check_suffix(arguments.out, "html", "htm")
    table = table_options_of(arguments)
    page = render_report(
        arguments.workdirs, load_options_of(arguments), arguments.data or "", table
    )
    write_output(arguments.out, page.encode(errors="backslashreplace"))


# The `audit` command.


def run_audit(arguments: argparse.Namespace) -> None:
    if arguments.out:
        check_suffix(arguments.out, "html", "htm")
    table = TableOptions(**table_options_of(arguments))
    audit = audit_source(arguments.source, arguments.model, load_options_of(arguments), table)
    (say if arguments.json else print)(f"{len(audit.images):,} images were read.")
    for _, heading, found in sections(audit):
        (say if arguments.json else print)(heading)
        for each in found:
            line = printable(f"  {each['score']:5.2f}  {each['path']}: {describe(each)}")
            print(json.dumps(each) if arguments.json else line)
    if problems := list(map(": ".join, audit.unreadable.items())):
        (say if arguments.json else print)(f"Files that cannot be read:{listed(problems, 50)}")
    if arguments.out:
        page = render_audit(arguments.source, audit)
        write_output(arguments.out, page.encode(errors="backslashreplace"), say)
