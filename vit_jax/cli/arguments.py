"""What several commands do with their flags: opening the MODEL, and writing to --out."""

import argparse
import dataclasses
from typing import Any

from vit_jax.datasets.sources.options import TableOptions
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.evaluation import require_data_for
from vit_jax.inference.loader import LoadOptions, load_classifier, open_model
from vit_jax.inference.zero_shot import PROMPT
from vit_jax.messages import InputError


def load_options_of(arguments: argparse.Namespace) -> LoadOptions:
    precision = getattr(arguments, "precision", "float32")
    batch_size = getattr(arguments, "batch_size", 0)
    size = getattr(arguments, "image_size", None)
    bit_depth = getattr(arguments, "bit_depth", 0)
    options = LoadOptions.of(
        arguments.code, arguments.allow_changed_code, precision, batch_size, size, bit_depth
    )
    return dataclasses.replace(options, large=getattr(arguments, "large", ""))


def table_options_of(arguments: argparse.Namespace) -> dict[str, str]:
    """Gives those of the flags for reading a table that the user has set."""
    names = [field.name for field in dataclasses.fields(TableOptions)] + ["same_subjects"]
    options = {name: value for name in names if (value := getattr(arguments, name, None))}
    if "data" in arguments:
        require_data_for(options, arguments.data)
    return options


def exact_model(arguments: argparse.Namespace) -> Any:
    """Opens the MODEL in float32, whatever --precision says."""
    options = LoadOptions.of(
        arguments.code,
        arguments.allow_changed_code,
        "float32",
        arguments.batch_size,
        bit_depth=getattr(arguments, "bit_depth", 0),
    )
    return open_model(arguments.model, options)


def named_model(arguments: argparse.Namespace) -> Any:
    return open_model(arguments.model, load_options_of(arguments))


def named_classifier(arguments: argparse.Namespace, purpose: str) -> Classifier:
    return load_classifier(arguments.model, load_options_of(arguments), purpose)


def with_labels(model: Classifier, arguments: argparse.Namespace) -> Classifier:
    """Gives a model that has classes: its own, or those of --labels."""
    if arguments.labels is not None:
        model = model.with_labels(arguments.labels, arguments.prompt or PROMPT)
    elif arguments.prompt:
        raise InputError(
            "--prompt only works with --labels. Add the class names, as in --labels=cat,dog."
        )
    model.require_head()
    return model
