"""Training, and --dry-run."""

import argparse
import json

from vit_jax.config import load_config
from vit_jax.config.keys import flatten
from vit_jax.messages import InputError


def run_train(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    if not arguments.workdir and not arguments.dry_run:
        raise InputError("Say where the run should go, with --workdir=DIR.")

    from vit_jax.cli.arguments import load_options_of
    from vit_jax.runtime import hosts
    from vit_jax.runtime.startup import keep_freed_memory
    from vit_jax.training.run import Run
    from vit_jax.training.train import fit, prepare
    from vit_jax.workdir import runs

    workdir = runs.as_workdir(arguments.workdir) if arguments.workdir else None
    run = Run(workdir, extend=arguments.extend, started=arguments.started) if workdir else None
    experiment = prepare(
        config, None, load_options_of(arguments), workdir, dry_run=arguments.dry_run
    )
    if run and not arguments.dry_run:
        keep_freed_memory()
        results = fit(experiment, run)
        if hosts.is_primary():
            print(json.dumps(results, indent=2))
        return
    if run:
        run.check(experiment)
    for name, value in flatten(experiment.config).items():
        print(f"{name} = {value!r}")
    print(f"\n{experiment.describe()}")
