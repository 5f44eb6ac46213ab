"""The command without a name, which trains. The other commands are in `commands.py`.

A command imports its libraries only when it runs, so --help is fast.
"""

import argparse
import json
import os
import sys
import time

from vit_jax import __version__
from vit_jax.cli.flags import Parser, add_code_flags, split_overrides
from vit_jax.config import load_config
from vit_jax.config.keys import flatten
from vit_jax.messages import InputError, note_on_accuracy, say

_KEYS = "To set a config key, add a flag such as --config.train.epochs=5. --dry-run lists the keys"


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


def training_parser(program: str) -> Parser:
    parser = Parser(
        prog=program,
        usage="%(prog)s --config=NAME --workdir=DIR [--config.KEY=VALUE ...] [--dry-run]\n"
        "       %(prog)s COMMAND ...",
        description=f"Trains a model, or resumes the run that is in the workdir.\n{_KEYS}.",
    )
    add = parser.add_argument
    add("--config", required=True, metavar="NAME", help="a packaged config, or a config file")
    add("--workdir", metavar="DIR", help="the folder for the run's checkpoints, metrics and curves")
    about = "check the config, the data and the workdir, and print every key, but do not train"
    add("--dry-run", action="store_true", help=about)
    add("--extend", action="store_true", help="continue the run for more epochs or steps")
    add_code_flags(parser)
    version = f"annotated-vit {__version__}"
    add("--version", action="version", version=version, help="print the version")
    return parser


def _parse_training(argv: list[str]) -> argparse.Namespace:
    flags, overrides = split_overrides(argv)
    parser = training_parser(_program())
    if "--help" in flags or "-h" in flags:
        from vit_jax.cli.overview import overview

        parser.epilog = overview()

    arguments, unknown = parser.parse_known_args(flags)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. {_KEYS}")

    arguments.overrides = overrides
    arguments.run = run_train
    return arguments


def _program() -> str:
    """Returns the words with which the user started this program."""
    name = os.path.basename(sys.argv[0])
    return {"main.py": "python main.py", "__main__.py": "python -m vit_jax"}.get(name, name)


def run_train(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    if not arguments.workdir and not arguments.dry_run:
        raise InputError("Say where the run should go, with --workdir=DIR.")

    # These import JAX, so a mistake in the config is reported before that wait.
    from vit_jax.runtime import hosts
    from vit_jax.runtime.startup import keep_freed_memory, share_one_heap
    from vit_jax.training import run
    from vit_jax.training.build import prepare
    from vit_jax.training.experiment import Permissions
    from vit_jax.training.train import fit
    from vit_jax.workdir.runs import as_workdir

    share_one_heap()
    workdir = as_workdir(arguments.workdir) if arguments.workdir else None
    request = workdir and run.Request(workdir, arguments.extend, started=arguments.started)
    permissions = Permissions.of(arguments.code, arguments.allow_changed_code)
    experiment = prepare(config, None, permissions, workdir, dry_run=arguments.dry_run)
    if request and not arguments.dry_run:
        keep_freed_memory()
        results = fit(experiment, request)
        if hosts.is_primary():
            print(json.dumps(results, indent=2))
            if note := note_on_accuracy(results, "test_") or note_on_accuracy(results, "val_"):
                say(f"Note: {note}")
        return

    if request:
        run.check(experiment, request)
    for name, value in flatten(experiment.config).items():
        print(f"{name} = {value!r}")
    print(f"\n{experiment.describe()}")
