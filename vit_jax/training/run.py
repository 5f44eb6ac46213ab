"""A workdir while an experiment trains in it: the lock, restoring, the first records, the results.

On many hosts, the first one reads and writes the workdir, and tells the others what it found.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vit_jax.messages import Diverged, InputError, RunError, cause_of, say
from vit_jax.runtime import hosts
from vit_jax.runtime.placement import explain_out_of_memory
from vit_jax.training.callbacks import Callback, Outcome, Run
from vit_jax.training.flops import flop_counter
from vit_jax.training.monitor import Monitor
from vit_jax.training.prepared import PreparedExperiment
from vit_jax.training.state import TrainState
from vit_jax.workdir import runs
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.metadata import Metadata, Weights, read_json, write_json


@dataclasses.dataclass(frozen=True)
class Request:
    """Where and how the caller wants an experiment trained."""

    workdir: Path
    extend: bool = False  # Whether the run may be longer than the stored one.
    brief: bool = False  # `Run` explains `brief` and `started`.
    started: float = dataclasses.field(default_factory=time.perf_counter)


def check(experiment: Any, request: Request) -> None:
    """Refuses a workdir that holds another run, or this run from other code."""
    _check_folder(experiment, request)
    if runs.stored_run(request.workdir):
        from vit_jax.training import resuming

        resuming.require_same_run(experiment, request.workdir, request.extend)


def _check_folder(experiment: PreparedExperiment, request: Request) -> None:
    workdir = request.workdir
    checkpoints = Checkpoints(workdir)  # This refuses a path that Orbax cannot write to.
    if request.extend and not checkpoints.steps():
        raise InputError(f"{workdir} holds no run to extend. Leave out --extend.")
    runs.check_location(workdir, experiment.metadata)


@contextlib.contextmanager
def claimed(experiment: Any, request: Request) -> Iterator[None]:
    """Holds the workdir for this process, and explains what goes wrong in it."""
    workdir = request.workdir

    def claim() -> None:
        _check_folder(experiment, request)  # Even the lock may not be written to a wrong folder.
        stack.enter_context(runs.locked(workdir))
        check(experiment, request)
        runs.remove_drafts(workdir)
        if not runs.stored_run(workdir):
            experiment.metadata.write(workdir)

    try:
        with contextlib.ExitStack() as stack, explain_out_of_memory():
            hosts.on_primary(claim)
            try:
                yield
            except Diverged as error:
                if hosts.is_primary():
                    write_json(workdir / runs.DIVERGED_FILE, {"error": str(error)})
                raise
    except OSError as error:
        raise RunError(
            f"Could not write to {workdir}: {cause_of(error)}. Fix that, and run the same command "
            "to resume."
        ) from error


def restore(experiment: PreparedExperiment, workdir: Path) -> tuple[dict[str, Any], Weights | None]:
    """Returns the newest checkpoint's record and state. A new run has neither."""
    if not hosts.on_primary(lambda: bool(runs.stored_run(workdir))):
        return {}, None
    from vit_jax.training import resuming

    return resuming.restore(experiment, workdir)


def results_if_finished(
    experiment: Any, workdir: Path, record: dict[str, Any]
) -> dict[str, Any] | None:
    file = workdir / runs.RESULTS_FILE
    if _remaining_steps(experiment, record) or not hosts.on_primary(file.exists):
        return None
    say(f"The run in {workdir} is finished. For a new one, choose another --workdir.")
    return hosts.on_primary(lambda: read_json(file))


def begin(experiment: PreparedExperiment, request: Request, record: dict[str, Any]) -> Run:
    """Records the code and the data that train from here on."""
    workdir = request.workdir
    step = record.get("step", 0)
    # No steps remain after a kill between the last checkpoint and the results.
    steps = _remaining_steps(experiment, record)

    def write_records() -> dict[str, int]:
        for outdated in runs.WRITTEN_AT_THE_END:
            (workdir / outdated).unlink(missing_ok=True)
        if steps:
            experiment.data.write_records(workdir)
            metadata = experiment.metadata
            if runs.stored_run(workdir):
                from vit_jax.training import resuming

                metadata = resuming.as_resumed(experiment, workdir, request.extend, step)
            runs.note_code(workdir, metadata, experiment.reference.training_code, step)
        return Metadata.read(workdir).first_length

    first_length = hosts.on_primary(write_records)
    planned_steps = experiment.total_steps
    if first_length:
        from vit_jax.training import resuming

        planned_steps = resuming.steps_before_extending(experiment, first_length)
    if hosts.is_primary() and not request.brief:
        say(experiment.describe() + (f"\nResuming from step {step:,}." if step else ""))
    return Run(workdir, record, steps, first_length, planned_steps, request.brief, request.started)


def finish(
    experiment: PreparedExperiment,
    run: Run,
    state: TrainState,
    monitor: Monitor,
    callbacks: list[Callback],
) -> dict[str, Any]:
    """Writes `results.json`, and returns its content."""
    results: dict[str, Any] = {"step": monitor.step, "parameters": experiment.parameters}
    results |= monitor.record()["scores"] | experiment.data.left_out
    outcome = Outcome(monitor.step, state.weights(), results)
    for callback in callbacks:
        outcome = callback.on_end(outcome)

    results = dict(outcome.results)
    for key, length in run.first_length.items():
        results[key.replace("train.", "extended_from_")] = length
    if experiment.config.train.precision == "auto":
        results["training_precision"] = experiment.step.precision
    count_flops = flop_counter(experiment, lambda: state)
    results["tflop"] = count_flops(monitor.step, run.planned_steps) / 1e12
    totals = monitor.record()
    results["step_seconds"] = totals["step_seconds"]
    results["images_per_second"] = totals["examples"] / totals["training_seconds"]
    results["seconds"] = totals["seconds"]
    if hosts.is_primary():
        write_json(run.workdir / runs.RESULTS_FILE, results)
    return results


def _remaining_steps(experiment: PreparedExperiment, record: dict[str, Any]) -> range:
    total = experiment.total_steps
    has_ended_early = record.get("gave_up_on") == total
    return range(total if has_ended_early else record.get("step", 0), total)
