"""A sweep's trials as a Slurm job array, through submitit."""

import math
import re
import shlex
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax.config.keys import flatten, nest
from vit_jax.messages import InputError, RunError, cause_of, listed, progress_bar, say
from vit_jax.runtime.signals import Interrupted
from vit_jax.sweeps.trial import Planned, run_trial
from vit_jax.training.build import prepare
from vit_jax.training.experiment import Permissions

try:
    import submitit
except ImportError as error:
    raise InputError("--slurm needs the package submitit. Run: pip install submitit") from error

MAX_REQUEUES = 100
DEFAULT_CPUS = 4  # Slurm's own default is one, which would starve an accelerator of images.


class _Job(submitit.helpers.Checkpointable):
    """One trial as a job. After pre-emption or a time limit, submitit queues it again to resume."""

    def __call__(self, values: dict[str, Any], folder: Path, permissions: Permissions) -> str:
        trial = Planned(nest(values | _cluster()), folder)
        experiment = prepare(trial.config, None, permissions, folder)
        while True:
            try:
                return run_trial(trial, experiment)
            except Interrupted:  # The run has saved. A job that exits now is not queued again.
                continue


def _cluster() -> dict[str, Any]:
    """Returns the keys by which the tasks of one job find each other, if it has several."""
    job = submitit.JobEnvironment()
    if job.num_tasks == 1:
        return {}
    if job.cluster == "slurm":
        return {"runtime.coordinator": "auto"}
    port = 61_440 + zlib.crc32(job.job_id.encode()) % 4096  # Above the usual ephemeral ports.
    place = {"runtime.num_processes": job.num_tasks, "runtime.process_id": job.global_rank}
    return place | {"runtime.coordinator": f"127.0.0.1:{port}"}


def _parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the options to the types that submitit needs, and checks them before a job runs."""
    parameters: dict[str, Any] = {"timeout_min": 60} | dict(options)
    if not any(name.endswith("cpus_per_gpu") for name in parameters):
        parameters.setdefault("cpus_per_task", DEFAULT_CPUS)
    if "slurm_time" in parameters:  # submitit can requeue only if it has the limit in minutes.
        parameters["timeout_min"] = _minutes(parameters.pop("slurm_time"))
    for name, value in parameters.items():
        if isinstance(value, str) and name.endswith(("_setup", "_teardown")):
            parameters[name] = [value]
        elif isinstance(value, str) and name.endswith("_srun_args"):
            parameters[name] = shlex.split(value)
    return parameters


def _minutes(time: object) -> int:
    """Parses a time in any of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))):
        raise InputError(f"--slurm: slurm_time={time} must be minutes, or as 02:00:00 or 1-12.")
    parts = [int(part) for part in found[2].split(":")]
    has_hours = found[1] or len(parts) == 3
    if not has_hours:
        parts.insert(0, 0)
    parts += [0] * (3 - len(parts))  # The minutes and the seconds may be left out.
    hours, minutes, seconds = parts
    days = int(found[1] or 0)
    return (days * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


def submit(
    trials: list[Planned], folder: Path, options: Mapping[str, Any], permissions: Permissions
) -> list[Any]:
    """`options` are submitit's parameters. With `cluster=local`, the jobs are processes here."""
    parameters = _parameters(options)
    cluster = parameters.pop("cluster", "slurm")
    try:
        executor = submitit.AutoExecutor(
            folder / ".slurm", cluster, slurm_max_num_timeout=MAX_REQUEUES
        )
        executor.update_parameters(**parameters)
    except (RuntimeError, ValueError, NameError, AssertionError, TypeError) as error:
        raise InputError(f"--slurm: {error}") from error
    try:
        with executor.batch():
            return [
                executor.submit(_Job(), flatten(t.config), t.folder, permissions) for t in trials
            ]
    except submitit.core.utils.FailedJobError as error:
        raise RunError(f"Slurm refused the jobs: {cause_of(error)}") from error


def run_on_slurm(
    trials: list[Planned], folder: Path, options: Mapping[str, Any], permissions: Permissions
) -> None:
    if not trials:
        return
    jobs = submit(trials, folder, options, permissions)
    say(
        f"Submitted {len(jobs)} job(s). The jobs continue if you stop this command, and you can "
        "run compare later."
    )
    finishing = submitit.helpers.as_completed(jobs, poll_frequency=2)
    failed = [
        job for job in progress_bar(finishing, total=len(jobs), unit=" trials") if job.exception()
    ]
    if failed:
        raise RunError(
            f"{len(failed)} trial(s) failed. Run the same command to resume them. Their logs are:"
            f"{listed(job.paths.stderr for job in failed)}"
        )
