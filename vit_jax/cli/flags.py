"""The argument parser, and the flags, that training and the other commands share."""

import argparse
from typing import Any, NoReturn

from vit_jax.messages import InputError

OVERRIDE = "--config."


class Parser(argparse.ArgumentParser):
    """A parser that takes no abbreviations, and raises InputError for a bad flag."""

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. For the flags, run: {self.prog} --help")


def add_code_flags(parser: Parser) -> None:
    parser.add_argument(
        "--code",
        action="append",
        default=[],
        metavar="FILE.py",
        help="run this file of yours, which the model was trained with. Repeat for each file",
    )
    parser.add_argument(
        "--allow-changed-code",
        action="store_true",
        help="use a stored model even if an edit to the code has changed its outputs",
    )


def split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the ordinary flags, and the value of each `--config.KEY=VALUE` by its key."""
    flags = []
    overrides = {}
    words = iter(argv)
    for word in words:
        if not word.startswith(OVERRIDE):
            flags.append(word)
            continue
        key, equals, value = word.removeprefix(OVERRIDE).partition("=")
        if not equals:  # The value is the next word.
            following = next(words, None)
            if following is None or following.startswith("--"):
                raise InputError(f"{word} needs a value. Write {word}=VALUE.")
            value = following
        overrides[key] = value
    return flags, overrides
