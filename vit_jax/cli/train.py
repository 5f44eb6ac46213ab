"""Training, and --dry-run."""

import argparse
import json
from pathlib import Path

from vit_jax.config import load_config
from vit_jax.config.defaults import flatten
from vit_jax.messages import InputError


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    if not arguments.workdir and not arguments.dry_run:
        raise InputError("Say where the run should go, with --workdir=DIR.")

    from vit_jax import experiment
    from vit_jax.runtime import hosts
    from vit_jax.training.progress import Stopwatch
    from vit_jax.workdir import runs

    trainer = experiment.prepare(config)
    if not arguments.dry_run:
        results = experiment.run(trainer, Path(arguments.workdir), Stopwatch(arguments.started))
        if hosts.is_primary():
            print(json.dumps(results, indent=2))
        return
    if arguments.workdir:
        runs.check_reusable(Path(arguments.workdir).expanduser(), trainer.task.metadata)
    for name, value in flatten(trainer.config).items():
        print(f"{name} = {value!r}")
    print(f"\n{experiment.describe(trainer)}")
