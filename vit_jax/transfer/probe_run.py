"""A probe as a run: it takes no steps, and writes a workdir like any other."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any, ClassVar, Self

from ml_collections import ConfigDict

from vit_jax.config import resolve
from vit_jax.datasets.dataset import ImageData
from vit_jax.files import remove
from vit_jax.messages import InputError, say
from vit_jax.runtime import hosts, startup
from vit_jax.tasks.task import Task
from vit_jax.training.callbacks import MakeCallback, Outcome, Run, opened
from vit_jax.training.experiment import Solved
from vit_jax.training.prepared import metadata_of
from vit_jax.training.run import Request, claimed, results_if_finished
from vit_jax.transfer.config import TRAINING_KEYS
from vit_jax.transfer.features import Features
from vit_jax.transfer.probe import Probe, fit_probe
from vit_jax.workdir import runs, same_run
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.checkpoints import Checkpoints
from vit_jax.workdir.metadata import (
    FAMILIARITY_FILE,
    OUT_OF_FOLD_FILE,
    Metadata,
    write_arrays,
    write_json,
)


@dataclasses.dataclass(frozen=True)
class ProbeRun(Solved):
    config: ConfigDict
    task: Task
    data: ImageData
    features: Features
    fingerprints: dict[str, str]
    callbacks: tuple[MakeCallback, ...] = ()
    total_steps: ClassVar = 0

    @functools.cached_property
    def probe(self) -> Probe:
        return fit_probe(self.config, self.task, self.data, self.features)

    @property
    def metadata(self) -> Metadata:
        """Describes the run before its features are chosen, and so with the whole model."""
        return metadata_of(self, self.features.runner.module)

    def with_callback(self, callback: MakeCallback) -> Self:
        return dataclasses.replace(self, callbacks=(*self.callbacks, callback))

    def with_seed(self, seed: int) -> Self:
        return dataclasses.replace(self, config=resolve(self.config, {"seed": seed}))

    def describe(self) -> str:
        runner = self.features.runner
        return (
            f"Data:    {self.config.data.source}: {self.data.description}\n"
            f"Model:   a linear head on a frozen {type(runner.module).__name__}, "
            f"whose features are computed in {runner.precision}"
        )

    def require_same_run(self, workdir: Path) -> None:
        """Compares what decides the result. The stored model is the result, and is not compared."""
        stored = Metadata.read(workdir)
        today = self.metadata
        unused = {key: x for key, x in today.config.items() if key.startswith(TRAINING_KEYS)}
        stored = dataclasses.replace(stored, config=stored.config | unused, model=today.model)
        same_run.require_same_run(workdir, stored, today)

    def fit(self, request: Request) -> dict[str, Any]:
        if request.extend:
            raise InputError(
                "A probe takes no steps, so it cannot be extended. Leave out --extend."
            )
        with claimed(self, request):
            if results := results_if_finished(self, request.workdir, record={}):
                return results
            if hosts.is_primary() and not request.brief:
                say(self.describe())
            return self.write(request, self.probe.scores(self.task, self.data.splits))

    def write(self, request: Request, scores: dict[str, Any]) -> dict[str, Any]:
        """Stores the model with these scores. The results come last, and mark the run finished."""
        probe = self.probe
        workdir = request.workdir
        familiarity = probe.familiarity(self.config, self.data)
        metadata = metadata_of(self, probe.module)
        reference = ReferenceOutputs(probe.module, metadata, self.task)

        def write_model() -> int:
            checkpoints = Checkpoints(workdir)
            step = max(checkpoints.steps(), default=0) + 1  # A killed run may have left some.
            remove(workdir / runs.METRICS_FILE)
            self.data.write_records(workdir)
            runs.note_code(workdir, metadata, reference.training_code, 0)
            write_arrays(workdir / FAMILIARITY_FILE, vars(familiarity))
            if probe.out_of_fold:
                write_arrays(workdir / OUT_OF_FOLD_FILE, vars(probe.out_of_fold))
            state = {"params/head/bias": probe.head.bias}  # Nothing resumes from a probe's state.
            checkpoints.save(
                step, probe.weights, state, {"step": step}, reference.of(probe.weights)
            )
            return step

        step = hosts.on_primary(write_model)
        startup.seal_cache()
        seconds = time.perf_counter() - request.started
        parameters = sum(x.size for name, x in probe.weights.items() if name.startswith("params/"))
        results = {"step": step, "parameters": parameters} | scores | self.data.left_out
        if self.data.is_cross_validated:
            results["folds"] = self.data.folds
        results |= {
            "features": probe.chosen.words,
            "precision": self.features.runner.precision,
            "tflop": probe.flops / 1e12,
            "step_seconds": 0.0,
            "images_per_second": sum(map(len, self.data.splits.values())) / seconds,
            "seconds": seconds,
        }
        numbers = {name: x for name, x in scores.items() if isinstance(x, int | float)}
        run = Run(workdir, {}, range(0), {}, 0, request.brief, request.started)
        with opened(self, run) as callbacks:
            for callback in callbacks:
                callback.on_log({"step": step, "epoch": 1, "seconds": seconds} | numbers)
                callback.on_end(Outcome(step, probe.weights, results))
        if hosts.is_primary():
            write_json(workdir / runs.RESULTS_FILE, results)
        return results
