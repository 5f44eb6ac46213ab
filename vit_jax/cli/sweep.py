"""The `sweep` command."""

import argparse
import re
from typing import Any

from vit_jax.cli.compare import show
from vit_jax.messages import InputError
from vit_jax.sweeps.sweep import plan_trials, run_trials
from vit_jax.training.experiment import Permissions
from vit_jax.workdir import runs


def run_sweep(arguments: argparse.Namespace) -> None:
    vary: dict[str, list[str]] = {}
    for text in arguments.vary:
        key, equals, values = text.removeprefix("config.").partition("=")
        if not equals:
            raise InputError(f"--vary={text} needs values. Write --vary=KEY=V1,V2.")
        vary.setdefault(key, []).extend(_split(values))
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", arguments.shard)):
        raise InputError(f"--shard={arguments.shard} must be I/N, as in 1/4.")
    slurm = None if arguments.slurm is None else _slurm_options(arguments.slurm)
    folder = runs.as_workdir(arguments.workdir)
    part = (int(shard[1]), int(shard[2]))
    trials = plan_trials(arguments.config, arguments.overrides, vary, arguments.seeds, folder)
    if comparison := run_trials(
        trials,
        folder,
        list(vary),
        part,
        slurm,
        Permissions.of(arguments.code, arguments.allow_changed_code),
    ):
        show(comparison, arguments.form)


def _split(text: str) -> list[str]:
    """Splits at the commas that are not within brackets, so that (32,64) is one value."""
    return [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", text)]


def _slurm_options(text: str) -> dict[str, Any]:
    """Parses NAME=VALUE pairs. A value may hold commas, as Slurm's own lists do."""
    options: dict[str, Any] = {}
    for pair in filter(None, re.split(r",\s*(?=\w+=|$)", text)):
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(
                f"--slurm takes NAME=VALUE pairs, as in timeout_min=600, and not {pair}."
            )
        options[name] = _slurm_value(name, value)
    return options


def _slurm_value(name: str, text: str) -> Any:
    if text.isdecimal():
        return int(text)
    if name == "mem_gb" and re.fullmatch(r"\d+\.\d+", text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)
