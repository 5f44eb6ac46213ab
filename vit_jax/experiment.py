"""From a config to a finished run."""

import contextlib
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from vit_jax.config import load_config, resolve
from vit_jax.data.sources import absolute_source
from vit_jax.messages import RunError, cause_of, say
from vit_jax.runtime import hosts, startup
from vit_jax.runtime.placement import explain_out_of_memory
from vit_jax.tasks.building import build_task
from vit_jax.tasks.combinations import check_combinations
from vit_jax.training.loop import fit
from vit_jax.training.progress import Stopwatch
from vit_jax.training.recorder import Recorder
from vit_jax.training.trainer import Trainer
from vit_jax.workdir import runs
from vit_jax.workdir.metadata import read_json


def train(
    config: ConfigDict | str | Path, workdir: str | Path, *, module: nn.Module | None = None
) -> dict[str, Any]:
    """Trains, resumes, or finds the run finished, and returns the content of `results.json`.

    `config` may be a packaged config's name or a file's path. `module` takes the place of the
    config's model: any Flax module whose `__call__(images, *, train)` gives a logit for each class.
    """
    wall = Stopwatch()
    return run(prepare(config, module), Path(workdir), wall)


def prepare(config: ConfigDict | str | Path, module: nn.Module | None = None) -> Trainer:
    """Checks the config, the data and the model. It compiles nothing."""
    config = load_config(config) if isinstance(config, str | Path) else resolve(config)
    config.data.source = absolute_source(config.data.source)
    check_combinations(config, own_module=module is not None)
    startup.start(config.runtime)
    with explain_out_of_memory():
        return Trainer(build_task(config, module), config)


def describe(trainer: Trainer) -> str:
    task, model = trainer.task, trainer.task.metadata.model["module"]
    micro_batch = len(trainer.places) // len(trainer.placement.mesh.local_devices) // trainer.passes
    return (
        f"Devices: {trainer.placement.describe()}, each with {trainer.passes} x {micro_batch} "
        f"{task.unit} a step\n"
        f"Data:    {trainer.config.data.source}: {task.description}\n"
        f"Model:   {model}, {trainer.parameters:,} parameters\n"
        f"Steps:   {trainer.total_steps:,} ({task.steps_per_epoch:,} an epoch)"
    )


def run(trainer: Trainer, workdir: Path, wall: Stopwatch) -> dict[str, Any]:
    workdir = workdir.expanduser().absolute()
    try:
        with contextlib.ExitStack() as stack, explain_out_of_memory():
            hosts.on_primary(
                lambda: stack.enter_context(runs.claim(workdir, trainer.task.metadata))
            )
            return _run_claimed(trainer, Recorder(workdir), wall)
    except OSError as error:
        raise RunError(
            f"Could not write to {workdir}: {cause_of(error)}. Fix that, and run the same command "
            "to resume."
        ) from error


def _run_claimed(trainer: Trainer, recorder: Recorder, wall: Stopwatch) -> dict[str, Any]:
    stored, progress = recorder.restore(trainer.shapes)
    results_file = recorder.workdir / runs.RESULTS_FILE
    if progress.step == trainer.total_steps and hosts.on_primary(results_file.exists):
        say(f"The run in {recorder.workdir} is finished. For a new one, choose another --workdir.")
        return hosts.on_primary(lambda: read_json(results_file))
    if hosts.is_primary():
        results_file.unlink(missing_ok=True)  # It described a last step that proved damaged.
        say(describe(trainer) + f"\nResuming from step {progress.step:,}." * bool(stored))

    with recorder.writing(tensorboard=trainer.config.runtime.tensorboard):
        state = jax.block_until_ready(trainer.start(stored))
        del stored
        if progress.step < trainer.total_steps:
            fit(trainer, recorder, state, progress, wall)
        else:  # It was killed between its last checkpoint and its results.
            recorder.draw()
    results = {"step": progress.step, "parameters": trainer.parameters} | progress.scores
    results["images_per_second"] = progress.examples / progress.training_seconds
    results["seconds"] = progress.seconds + wall.lap()
    recorder.finish(results)
    return results
