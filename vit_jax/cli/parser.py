"""Parses the command line. Training's flags are here, and the other commands' in `commands.py`.

A command imports its libraries only when it runs, so --help is fast.
"""

import argparse
import os
import sys
import time

from vit_jax import __version__
from vit_jax.cli.flags import Parser, add_code_flags, split_overrides
from vit_jax.config import packaged_configs

_KEYS = "A config key is set as in --config.train.epochs=5, and --dry-run prints every key"


def parse(argv: list[str]) -> argparse.Namespace:
    """Returns the flags' values. Its attribute `run` is the function that takes them."""
    started = time.perf_counter()
    names_a_command = bool(argv) and not argv[0].startswith("-")
    if names_a_command:
        from vit_jax.cli.commands import parse_command

        arguments = parse_command(_program(), argv[0], argv[1:])
    else:
        arguments = _parse_training(argv)
    arguments.started = started
    return arguments


def _parse_training(argv: list[str]) -> argparse.Namespace:
    flags, overrides = split_overrides(argv)
    parser = Parser(
        prog=_program(),
        usage="%(prog)s --config=NAME --workdir=DIR [--config.KEY=VALUE ...] [--dry-run]\n"
        "       %(prog)s COMMAND ...",
        description=f"Trains a model, or resumes the run that is in the workdir.\n{_KEYS}.",
    )
    add = parser.add_argument
    add("--config", required=True, metavar="NAME", help="a config below, or a config file's path")
    add("--workdir", metavar="DIR", help="where checkpoints, metrics and curves go")
    add("--dry-run", action="store_true", help="check everything, and print every config key")
    add("--extend", action="store_true", help="carry the run on, to more epochs or steps")
    add_code_flags(parser)
    add("--version", action="version", version=f"annotated-vit {__version__}")
    if "--help" in flags or "-h" in flags:
        parser.epilog = _configs_and_commands()

    arguments, unknown = parser.parse_known_args(flags)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. {_KEYS}")
    from vit_jax.cli.train import run_train

    arguments.overrides = overrides
    arguments.run = run_train
    return arguments


def _configs_and_commands() -> str:
    """Returns the end of --help: a line about each packaged config, and about each command."""
    from vit_jax.cli.commands import COMMANDS

    lines = ["configs:"]
    for name, file in packaged_configs().items():
        summary = file.read_text(encoding="utf-8").splitlines()[0].strip('"')
        lines.append(f"  {name:23}{summary}")
    lines += ["", "commands (each has --help):"]
    lines += [f"  {name:23}{command.description}" for name, command in COMMANDS.items()]
    return "\n".join(lines)


def _program() -> str:
    """Returns the words with which the user started this program."""
    name = os.path.basename(sys.argv[0])
    return {"main.py": "python main.py", "__main__.py": "python -m vit_jax"}.get(name, name)
