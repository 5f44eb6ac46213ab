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

    # These import JAX, so a mistake in the config is reported before that wait.
    from vit_jax.runtime import hosts
    from vit_jax.runtime.startup import keep_freed_memory
    from vit_jax.training import run
    from vit_jax.training.build import prepare
    from vit_jax.training.experiment import Permissions
    from vit_jax.training.train import fit
    from vit_jax.workdir.runs import as_workdir

    workdir = as_workdir(arguments.workdir) if arguments.workdir else None
    request = workdir and run.Request(workdir, arguments.extend, started=arguments.started)
    permissions = Permissions.of(arguments.code, arguments.allow_changed_code)
    experiment = prepare(config, None, permissions, workdir, dry_run=arguments.dry_run)
    if request and not arguments.dry_run:
        keep_freed_memory()
        results = fit(experiment, request)
        if hosts.is_primary():
            print(json.dumps(results, indent=2))
        return

    if request:
        run.check(experiment, request)
    for name, value in flatten(experiment.config).items():
        print(f"{name} = {value!r}")
    print(f"\n{experiment.describe()}")
