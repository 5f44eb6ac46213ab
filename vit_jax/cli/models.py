"""The MODEL that a command names, with the flags that every such command has."""

import argparse
from typing import Any

from vit_jax.inference.loader import open_model
from vit_jax.inference.witness import Trust


def trust_in(arguments: argparse.Namespace) -> Trust:
    return Trust.of(arguments.code, arguments.allow_changed_code)


def named_model(arguments: argparse.Namespace) -> Any:
    return open_model(arguments.model, trust_in(arguments))
