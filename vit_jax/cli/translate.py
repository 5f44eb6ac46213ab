"""The `translate` command."""

import argparse
import io
import itertools
import os
import sys
from collections.abc import Iterator

from vit_jax.cli.arguments import named_model
from vit_jax.messages import InputError, say
from vit_jax.translation.tokenizer import MAX_LINE_CHARACTERS
from vit_jax.translation.translator import Translator, too_long

CHUNK = 2048  # Lines that are sorted by length and translated together.


def run_translate(arguments: argparse.Namespace) -> int:
    """A line that is too long is reported and left empty, so the lines stay aligned."""
    model = named_model(arguments)
    if not isinstance(model, Translator):
        raise InputError(f"{arguments.model} is an image model. Use `predict` with it.")
    if files := [text for text in arguments.text if os.path.isfile(text)]:
        raise InputError(
            f"{files[0]} is a file. To translate its lines, write: < {files[0]}. To translate its "
            f"name, write: echo {files[0]} | in front of the command."
        )
    lines = arguments.text or _input_lines()
    typed = not arguments.text and sys.stdin.isatty()
    if typed:
        say("Type a sentence on each line. Ctrl-D ends.")
    numbered = enumerate(lines, start=1)
    status = 0
    try:
        while chunk := list(itertools.islice(numbered, 1 if typed else CHUNK)):
            encoded = [model.tokenizer.encode(line) for _, line in chunk]
            for (number, _), tokens in zip(chunk, encoded, strict=True):
                if tokens is None:
                    say(f"Error: line {number}: {too_long(model)}.")
                    status = 2
            for tokens in model.search(encoded, arguments.beam):
                print(model.tokenizer.decode(tokens), flush=typed)
    except UnicodeDecodeError as error:
        raise InputError("Standard input is not UTF-8. Save the text as UTF-8.") from error
    return status


def _input_lines() -> Iterator[str]:
    """Yields the lines of standard input. A huge line is cut to just past the length limit."""
    stream = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", newline="\n")
    while line := stream.readline(MAX_LINE_CHARACTERS + 1):
        rest = line
        while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
            rest = stream.readline(MAX_LINE_CHARACTERS + 1)
        yield line
