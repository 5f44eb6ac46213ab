"""The MODEL that a command names, with the flags that every such command has."""

import argparse
from typing import Any

from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import load_classifier, open_model
from vit_jax.inference.witness import Trust


def trust_in(arguments: argparse.Namespace) -> Trust:
    precision = getattr(arguments, "precision", "float32")
    batch_size = getattr(arguments, "batch_size", 0)
    return Trust.of(arguments.code, arguments.allow_changed_code, precision, batch_size)


def exact_model(arguments: argparse.Namespace) -> Any:
    """In float32, whatever --precision says."""
    options = Trust.of(
        arguments.code, arguments.allow_changed_code, "float32", arguments.batch_size
    )
    return open_model(arguments.model, options)


def named_model(arguments: argparse.Namespace) -> Any:
    return open_model(arguments.model, trust_in(arguments))


def named_classifier(arguments: argparse.Namespace, purpose: str) -> Classifier:
    return load_classifier(arguments.model, trust_in(arguments), purpose)
