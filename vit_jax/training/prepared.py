"""What the loop takes: an experiment with its optimiser, its step and its evaluation."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Self

from flax.traverse_util import unflatten_dict

from vit_jax import own_code, registry
from vit_jax.config.builders import own_references
from vit_jax.config.keys import flatten
from vit_jax.config.own_keys import FUNCTIONS
from vit_jax.data.loader import Batch, read_batches
from vit_jax.messages import InputError
from vit_jax.training.callbacks import Run
from vit_jax.training.compiled import CompiledStep
from vit_jax.training.experiment import Experiment, Predictor
from vit_jax.training.optimizer import build_optimizer
from vit_jax.training.state import TrainState, Variables
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.metadata import Metadata
from vit_jax.workdir.modules import spec_of

MAX_STEPS = 2**31 - 1  # The step is counted in 32 bits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreparedExperiment(Experiment):
    step: CompiledStep
    predict: Predictor
    metadata: Metadata
    reference: ReferenceOutputs  # Each checkpoint stores these, so that changed code is noticed.

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        """Adds what follows from an experiment. Nothing is compiled or written yet."""
        config = experiment.config
        steps_per_epoch = experiment.loader.sampler.steps_per_epoch
        optimizer = build_optimizer(config, steps_per_epoch, experiment.model.learning_rate_scales)
        step = CompiledStep(experiment, optimizer)
        metadata = metadata_of(experiment, experiment.model.module)
        own = own_references(config)
        functions = [own_code.find(own[key]) for key in FUNCTIONS if key in own]
        return cls(
            **vars(experiment),
            step=step,
            predict=experiment.model.predictor(experiment, step.placement),
            metadata=metadata,
            reference=ReferenceOutputs(
                experiment.model.module, metadata, experiment.task, *functions
            ),
        )

    @property
    def total_steps(self) -> int:
        return self.step.optimizer.total_steps

    @property
    def parameters(self) -> int:
        weights = self.step.shapes.weights()
        return sum(x.size for name, x in weights.items() if name.startswith("params/"))

    def batches(self, steps: range, planned_steps: int | None = None) -> Iterator[Batch]:
        """Yields each step's batch, on the devices. For `planned_steps`, see `Run`."""
        loader = dataclasses.replace(self.loader, planned_steps=planned_steps or self.total_steps)

        def read(step: int) -> Batch:
            return self.step.placement.put_batch(loader.batch(step, self.step.indices))

        batches = read_batches(read, steps, streamed=loader.streamed)
        # Each is fetched a step early, so that an unreadable image is known before it is needed.
        return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [Batch()])))

    def compile(self, state: TrainState, run: Run) -> None:
        """Compiles the step before the loop, so that until then a Ctrl-C stops at once."""
        for batch in self.batches(run.steps[:1], run.planned_steps):
            self.step.compiled(state, batch)

    def evaluate(self, state: TrainState, *, last: bool) -> dict[str, float]:
        """Returns the scores on the held-out splits, each named SPLIT_SCORE."""
        variables = unflatten_dict(state.weights(), sep="/")
        scores = self.model.scores(self, variables, last=last)
        if state.ema:  # Beside their average, the trained weights themselves are scored.
            raw = self.model.scores(self, state.variables(averaged=False), last=False)
            scores |= {f"{name}_raw": raw[name] for name in raw if not name.endswith("_examples")}
        return scores

    def score(
        self, variables: Variables, splits: dict[str, Any], *, last: bool
    ) -> dict[str, float]:
        if self.task.slow_to_score and not last:
            splits = {name: split for name, split in splits.items() if name != "test"}
        return self.task.evaluate(functools.partial(self.predict, variables), splits)

    def checked(self) -> Self:
        """Makes the checks that need every part, before anything is compiled or written."""
        keys = self.config.optimizer
        if keys.name not in registry.OPTIMIZERS or keys.learning_rate_scales:
            from vit_jax.training.other_optimizers import check_optimizer

            check_optimizer(keys, self.step.optimizer, self.step.shapes)
        if not self.step.shapes.params:
            raise InputError(
                "Every parameter is frozen, so there is nothing to train. Freeze less."
            )
        if self.total_steps > MAX_STEPS:
            raise InputError(
                f"The run has {self.total_steps:,} steps, and the limit is {MAX_STEPS:,}. Lower "
                "train.epochs, train.steps or train.tflop."
            )
        if self.reference.code.own:
            registry.module("training.trial_step").try_on_shapes(self.step)
        return self

    def describe(self) -> str:
        step = self.step
        rows = len(step.indices) // len(step.placement.mesh.local_devices) // step.micro_batches
        return (
            f"Devices: {step.placement.describe()}, "
            f"each with {step.micro_batches} x {rows} {self.data.unit} a step\n"
            f"Data:    {self.config.data.source}: {self.data.description}\n"
            f"Model:   {type(self.model.module).__name__}, {self.parameters:,} parameters\n"
            f"Steps:   {self.total_steps:,} ({self.loader.sampler.steps_per_epoch:,} an epoch)"
        )


def metadata_of(experiment: Any, module: Any) -> Metadata:
    config = experiment.config
    task = experiment.task
    is_own = own_code.is_reference(config.task)
    attributes = {}
    if is_own or "loss" in config:
        from vit_jax.workdir.rebuilding import attributes_of

        attributes = attributes_of(task)
    return Metadata(
        task=(is_own and own_code.name_of(type(task))) or config.task,
        model=spec_of(module),
        preprocessing=dataclasses.asdict(experiment.data.preprocessing),
        class_names=task.names,
        config=flatten(config),
        inputs=experiment.data.fingerprints | experiment.fingerprints,
        task_attributes=attributes,
        objective={"score": task.main_score, "maximize": task.maximize},
    )
