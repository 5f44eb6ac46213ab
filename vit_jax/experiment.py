"""From a config to a finished run."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.building.combinations import check_combinations
from vit_jax.building.jobs import build_job
from vit_jax.building.plans import build_plan, require_plain_updates
from vit_jax.building.resuming import completed, extended
from vit_jax.building.settling import own_references, settled
from vit_jax.config.defaults import flatten
from vit_jax.inference.witness import Trust, Witness
from vit_jax.messages import InputError, RunError, cause_of, say
from vit_jax.parallel import hosts
from vit_jax.parallel.placement import explain_out_of_memory
from vit_jax.runtime import startup
from vit_jax.training.loop import fit
from vit_jax.training.optimizer import OPTIMIZERS
from vit_jax.training.progress import Diverged, Stopwatch
from vit_jax.training.recorder import Recorder
from vit_jax.training.selection import Selection
from vit_jax.training.trainer import Trainer
from vit_jax.workdir import runs
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.code import training_files
from vit_jax.workdir.exported import FAMILIARITY_FILE
from vit_jax.workdir.metadata import Metadata, read_json, write_json


def train(
    config: ConfigDict | str | Path,
    workdir: str | Path,
    *,
    module: nn.Module | None = None,
    code: str | Path | Sequence[str | Path] = (),
    allow_changed_code: bool = False,
    extend: bool = False,
) -> dict[str, Any]:
    """Trains, resumes, or finds the run finished, and returns the content of `results.json`.

    `config` may be a packaged config's name or a file's path. `module` takes the place of the
    config's model: any Flax module whose `__call__(images, *, train)` gives a logit for each class.
    `code` are the files that `init_from` or `teacher` needs, as for `load`. `extend` lets
    `train.epochs` be more than the stored run's.
    """
    wall, folder = Stopwatch(), runs.as_workdir(workdir)
    return prepare(config, module, Trust.of(code, allow_changed_code), folder).run(
        folder, wall, extend=extend
    )


def prepare(
    config: ConfigDict | str | Path,
    module: nn.Module | None = None,
    trust: Trust | None = None,
    workdir: Path | None = None,
) -> "Experiment":
    """Checks the config, the data and the model. It writes nothing, and compiles no step."""
    config = settled(config, module)
    check_combinations(config, own_module=module is not None)
    startup.start(config.runtime)
    if workdir:
        config.rules = hosts.on_primary(lambda: runs.rules_of(workdir)) or config.rules
    with explain_out_of_memory(), own_code.blamed():
        return Experiment(config, module, trust or Trust())


class Experiment(Trainer):
    def __init__(self, config: ConfigDict, module: nn.Module | None, trust: Trust) -> None:
        own = own_references(config)
        named = tuple(reference.rpartition(":")[0] for reference in own.values())
        self.config, self.trust = config, Trust((*trust.files, *named), trust.changed_code)
        job = build_job(config, module, self.trust)
        super().__init__(job, build_plan(config, job.sampler.steps_per_epoch))
        if (self.plan.keep_best or self.plan.patience) and "val" not in job.splits:
            raise InputError(
                "train.keep_best and train.patience choose by a val split, and never by test. This "
                "data has none: hold one out, with --config.data.val_fraction=0.1."
            )
        optimizer = [own_code.find(own[key]) for key in own.keys() & {"optimizer.name"}]
        self.witness = Witness(job.module, job.metadata, getattr(job, "task", None), *optimizer)
        if config.optimizer.name not in OPTIMIZERS:
            require_plain_updates(config.optimizer.name, self.optimizer, self.shapes)
        if self.witness.code.own:
            self.rehearse()

    def become(self, config: ConfigDict) -> None:
        """Turns into the run of a settled config that differs only in what `follow` allows."""
        self.config = config
        self.job.metadata = dataclasses.replace(self.job.metadata, config=flatten(config))
        self.follow(build_plan(config, self.steps_per_epoch))

    def describe(self) -> str:
        job, devices = self.job, len(self.placement.mesh.local_devices)
        return (
            f"Devices: {self.placement.describe()}, each with {self.passes} x "
            f"{len(self.places) // devices // self.passes} {job.unit} a step\n"
            f"Data:    {self.config.data.source}: {job.description}\n"
            f"Model:   {type(job.module).__name__}, {self.parameters:,} parameters\n"
            f"Steps:   {self.total_steps:,} ({self.steps_per_epoch:,} an epoch)"
        )

    def _completer(self, extend: bool, step: int = 0) -> runs.Completer:
        def complete(stored: Metadata) -> Metadata:
            today = completed(stored, self.job.metadata, self.trust.files)
            return extended(today, self.plan.epochs, step) if extend else today

        return complete

    def check(self, workdir: Path, *, extend: bool = False) -> None:
        """Refuses a workdir that holds another run, or this one from other code."""
        if extend and not Checkpoints(workdir).steps():
            raise InputError(f"{workdir} holds no run to extend. Leave out --extend.")
        runs.check_reusable(workdir, self.job.metadata, self._completer(extend))
        if saved := Checkpoints(workdir).newest_intact_model():
            weights, witness = saved
            self.witness.require(witness, weights, workdir, self.trust, resuming=True)

    def may_have_been_fixed(self, workdir: Path) -> bool:
        """Whether the run there diverged, with other code, data or libraries than this one has."""
        if not (workdir / runs.DIVERGED_FILE).is_file():
            return False
        stored, now = Metadata.read(workdir), self.job.metadata
        before = training_files(stored.code[-1]["files"]) if stored.code else {}
        same_code = before == training_files(self.witness.training_code.files)
        return not same_code or (stored.inputs, stored.versions) != (now.inputs, now.versions)

    def run(
        self, workdir: Path, wall: Stopwatch, *, extend: bool = False, brief: bool = False
    ) -> dict[str, Any]:
        def claim() -> None:
            self.check(workdir, extend=extend)
            stack.enter_context(runs.claim(workdir, self.job.metadata, self._completer(extend)))

        try:
            with contextlib.ExitStack() as stack, explain_out_of_memory():
                hosts.on_primary(claim)
                try:
                    return self._run_claimed(
                        Recorder(workdir, self.witness.of, brief), wall, extend
                    )
                except Diverged as error:
                    if hosts.is_primary():
                        write_json(workdir / runs.DIVERGED_FILE, {"error": str(error)})
                    raise
        except OSError as error:
            raise RunError(
                f"Could not write to {workdir}: {cause_of(error)}. Fix that, and run the same "
                "command to resume."
            ) from error

    def _run_claimed(self, recorder: Recorder, wall: Stopwatch, extend: bool) -> dict[str, Any]:
        stored, progress = recorder.restore(self.shapes)
        workdir, results_file = recorder.workdir, recorder.workdir / runs.RESULTS_FILE
        unfinished = self.total_steps not in (progress.step, progress.gave_up_on)
        if not unfinished and hosts.on_primary(results_file.exists):
            say(f"The run in {workdir} is finished. For a new one, choose another --workdir.")
            return hosts.on_primary(lambda: read_json(results_file))
        if hosts.is_primary():
            for outdated in (
                results_file,
                workdir / runs.DIVERGED_FILE,
                workdir / FAMILIARITY_FILE,
            ):
                outdated.unlink(missing_ok=True)
            if not recorder.brief:
                say(self.describe() + f"\nResuming from step {progress.step:,}." * bool(stored))
        if unfinished:
            complete, code = self._completer(extend, progress.step), self.witness.training_code
            hosts.on_primary(lambda: runs.note_code(workdir, complete, code, progress.step))
            if progress.gave_up_on:  # It has been extended since.
                progress.gave_up_on = progress.waited = 0

        extensions = hosts.on_primary(lambda: Metadata.read(workdir).extensions)
        first_plan = extensions[0]["from_epochs"] if extensions else self.plan.epochs
        self.job.planned_steps = first_plan * self.steps_per_epoch

        best = recorder.restore_model(self.shapes) if stored and self.plan.keep_best else None
        selection = Selection(self, progress, best)
        with recorder.writing(tensorboard=self.plan.tensorboard):
            state = jax.block_until_ready(self.start(stored))
            del stored
            if unfinished:  # Otherwise it was killed between its last checkpoint and its results.
                state = fit(self, recorder, state, selection, wall)
            if recorder.brief or not unfinished:
                recorder.draw()
        results = {"step": progress.step, "parameters": self.parameters} | selection.results(state)
        companions = self.job.companions(selection.model(state))
        if extensions:
            results["extended_from_epochs"] = first_plan
        results["tflop"] = self.job.training_flops(state, progress.step) / 1e12
        results["step_seconds"] = progress.step_seconds
        results["images_per_second"] = progress.examples / progress.training_seconds
        results["seconds"] = progress.seconds + wall.lap()
        recorder.finish(results, companions)
        return results
