"""What `train.prepare` builds: all that a run needs but its workdir, and how it is evaluated."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.cache import checksum
from vit_jax.config import load_config
from vit_jax.config.builders import own_references, total_steps
from vit_jax.config.keys import flatten
from vit_jax.config.own_keys import FUNCTIONS
from vit_jax.data.examples import NO_LABEL
from vit_jax.data.groups import group_numbers
from vit_jax.data.large_split import read_so_far
from vit_jax.data.loader import Batch, Loader
from vit_jax.data.memory import Memory
from vit_jax.data.sampling import sample
from vit_jax.data.splitting import with_folds
from vit_jax.data.threads import read_batches
from vit_jax.inference.evaluation import OutOfFold
from vit_jax.inference.familiarity import MAX_REMEMBERED, Familiarity
from vit_jax.inference.image_runner import batches_of, forward_of, pick_head_inputs
from vit_jax.inference.loader import LoadOptions
from vit_jax.messages import InputError
from vit_jax.runtime import hosts
from vit_jax.runtime.forward import Forward
from vit_jax.tasks import Task
from vit_jax.tasks.translation import TextRunner
from vit_jax.training.compiled import CompiledStep
from vit_jax.training.dataset import Dataset
from vit_jax.training.flops import steps_within
from vit_jax.training.model import Model, starts_from_probe
from vit_jax.training.optimizer import build_optimizer, check_optimizer
from vit_jax.training.probe import FeatureSplit, FittedHeads, suits
from vit_jax.training.step import TrainState, Variables
from vit_jax.training.writers import find_writer
from vit_jax.workdir import runs
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.metadata import Metadata, Weights
from vit_jax.workdir.modules import attributes_of, spec_of
from vit_jax.workdir.seen import Seen

MAX_STEPS = 2**31 - 1  # The step is counted in 32 bits.


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: ConfigDict
    options: LoadOptions
    task: Task
    data: Dataset
    model: Model
    loader: Loader
    step: CompiledStep
    teacher_seen: Seen

    @property
    def total_steps(self) -> int:
        return self.step.optimizer.total_steps

    @property
    def parameters(self) -> int:
        weights = self.step.shapes.weights()
        return sum(x.size for name, x in weights.items() if name.startswith("params/"))

    def batches(self, steps: range, planned_steps: int | None = None) -> Iterator[Batch]:
        """Gives each step's batch, on the devices.

        `planned_steps` is the length before --extend.
        """
        loader = dataclasses.replace(self.loader, planned_steps=planned_steps or self.total_steps)

        def read(step: int) -> Batch:
            return self.step.placement.put_batch(loader.batch(step, self.step.indices))

        return read_batches(read, steps, streamed=loader.streamed)

    @property
    def must_stop(self) -> bool:
        """Whether a large split has come to an image that cannot be read, nor be skipped."""
        split = self.data.large_split
        return bool(split and split.problems) and not self.config.data.skip_unreadable

    def unreadable(self) -> str:
        split = self.data.large_split
        found = hosts.on_all(lambda: split and split.report())
        return (
            f"These images cannot be read:{''.join(found)}\nTo skip and count such images, run the "
            "same command with --config.data.skip_unreadable=true."
        )

    @property
    def is_probe(self) -> bool:
        return isinstance(self.loader.split, FeatureSplit)

    @functools.cached_property
    def heads(self) -> FittedHeads | None:
        """A probe's heads, where the run needs them: for its scores, thresholds or first head."""
        task, probe, config = self.task, self.model.probe, self.config
        has_thresholds = type(task).thresholds is not Task.thresholds and suits(task)
        if not probe or (self.is_probe and not (self.data.is_cross_validated or has_thresholds)):
            return None
        if not self.is_probe:  # Fine-tuning starts from what the packaged probe would give.
            recipe = "multi_label" if task.labels == "tags" else "linear_probe"
            config = load_config(
                recipe, {"seed": config.seed, "data.balance_classes": config.data.balance_classes}
            )
            task = copy.copy(task)
            vars(task).update(label_smoothing=config.train.label_smoothing)
        train = self.data.splits["train"].examples
        if "fold" not in train.columns:
            train = with_folds(train, self.data.options, task.categorical)
        with own_code.blamed():
            return probe.fit(config, task, train.columns["fold"])

    @property
    def keeps_first_model(self) -> bool:
        is_tuning = self.model.is_usable and starts_from_probe(self.config, self.task)
        return is_tuning and self.data.is_too_small_to_tune

    def initial_state(self, stored: Weights | None) -> TrainState:
        """Gives the stored state or a new one. A new fine-tuning run gets a fitted head."""
        if stored is not None or self.is_probe or not self.heads:
            return self.step.initial_state(stored)
        return self.step.initial_state(head=self._with_thresholds(self.heads.weights))

    def weights_of(self, state: TrainState) -> dict[str, Any]:
        """Gives the weights that are the MODEL."""
        return self._with_thresholds(state.weights()) if self.is_probe else state.weights()

    def _with_thresholds(self, weights: dict[str, Any]) -> dict[str, Any]:
        if not self.heads or self.heads.thresholds is None:
            return weights
        return weights | {"params/head/bias": weights["params/head/bias"] - self.heads.thresholds}

    @property
    def seen(self) -> Seen:
        """What the model will have been trained on. Of a large split, what has been read."""
        trained = self._trained_on | self.teacher_seen.whole
        if self.data.large_split:
            trained |= Memory(read_so_far(self.data.large_split.hashes))
        head_only = self.is_probe or (self.keeps_first_model and bool(self.model.probe))
        seen = self.model.seen.after(trained, head_only=head_only)
        return seen.settled() if self.data.options.same_subjects == "no" else seen

    @functools.cached_property
    def _trained_on(self) -> Memory:
        return self.data.trained_on(self.task)

    @property
    def out_of_fold(self) -> OutOfFold | None:
        if not (self.data.is_cross_validated and self.heads):
            return None
        return OutOfFold(self.data.splits["train"].hashes, self.heads.outputs)

    def evaluate(self, variables: Variables, *, last: bool = False) -> dict[str, float]:
        """Gives the task's scores on the held-out splits, named SPLIT_SCORE."""
        if found := self.out_of_fold:  # These are of the finished heads.
            return (
                self.task.evaluate(lambda split, _: [found.of(split.hashes)], self.data.splits)
                if last
                else {}
            )
        skips_test = self.task.slow_to_score and not last
        splits = {n: x for n, x in self.model.splits.items() if n != "test" or not skips_test}
        return self.task.evaluate(functools.partial(self._predict, variables), splits)

    def evaluate_start(self, state: TrainState) -> dict[str, float]:
        """Scores a first model that can already do the task: on `val`, or else on `test`."""
        if self.out_of_fold:
            return self.evaluate(state.variables(), last=True)
        splits = self.model.splits
        splits = {n: x for n, x in splits.items() if n != "test" or "val" not in splits}
        return self.task.evaluate(functools.partial(self._predict, state.variables()), splits)

    def evaluate_state(self, state: TrainState, *, last: bool) -> dict[str, float]:
        """With a moving average, the weights themselves are scored too, as SPLIT_SCORE_raw."""
        scores = self.evaluate(unflatten_dict(self.weights_of(state), sep="/"), last=last)
        raw = self.evaluate(state.variables(averaged=False)) if state.ema else {}
        return scores | {f"{name}_raw": raw[name] for name in raw if not name.endswith("_examples")}

    @functools.cached_property
    def _predict(self) -> Any:
        """A function from variables, a split and a title to the model's outputs, in batches."""
        module: Any = self.model.in_step
        preprocessing, placement = self.data.preprocessing, self.step.placement
        if self.metadata.reads_text:
            runner = TextRunner(module, preprocessing, placement, self.config.decode.length_penalty)
            return lambda variables, split, title: runner.predict(variables, split)
        if self.is_probe and self.task.labels == "masks":
            forward = Forward(lambda v, x: module.apply(v, x.astype("f"), train=False), placement)
            return lambda variables, x, _: forward.batches(
                variables, x.features.__getitem__, len(x)
            )
        if self.is_probe:
            head = jax.jit(functools.partial(module.apply, train=False))
            return lambda variables, split, title: [np.asarray(head(variables, split.features))]
        return functools.partial(batches_of, forward_of(module, preprocessing, placement))

    def familiarity(self, variables: Variables) -> Familiarity | None:
        """A classifier that began from pretrained weights can tell images unlike its own."""
        if not (self.model.init_from and self.task.names) or self.task.labels == "masks":
            return None
        forward = forward_of(
            self.model.module, self.data.preprocessing, self.step.placement, pick_head_inputs
        )

        def features(name: str, rows: np.ndarray) -> np.ndarray:
            if isinstance(split := self.model.splits[name], FeatureSplit):
                return split.features[rows]
            parts = batches_of(forward, variables, split.take(rows), f"Features of {name}")
            return np.concatenate(list(parts))

        train, categorical = self.data.splits["train"].examples, self.task.categorical
        known = np.flatnonzero(train.labels != NO_LABEL)
        blocks = train.blocks if train.blocks is None else train.blocks[known]
        known = known[sample(train.labels[known] * categorical, MAX_REMEMBERED, 0, blocks)]
        train, trained = train.take(known), features("train", known)
        groups = train.columns.get("group", np.arange(len(train)))
        if "group" not in train.columns and not train.curated:
            groups = group_numbers(train, self.config.data.group, trained, categorical)[0]
        if "val" not in self.data.splits or self.data.is_cross_validated:
            return Familiarity.fit(trained, trained[:0], groups)
        rows = sample(np.zeros(len(self.data.splits["val"]), int), MAX_REMEMBERED, seed=0)
        return Familiarity.fit(trained, features("val", rows), groups)

    @functools.cached_property
    def metadata(self) -> Metadata:
        config, task, inputs = self.config, self.task, dict(self.data.fingerprints)
        if self.model.init_from:
            inputs["init_from's weights"] = self.model.init_from
        if self.step.constants:
            inputs["teacher's weights"] = checksum(flatten_dict(self.step.constants, sep="/"))[:16]
        own = own_code.name_of(type(task)) if own_code.is_reference(config.task) else None
        return Metadata(
            own or config.task,
            spec_of(self.model.module),
            dataclasses.asdict(self.data.preprocessing),
            task.names,
            flatten(config),
            inputs,
            task_attributes=attributes_of(task) if own or "loss" in config else {},
            objective={"score": task.main_score, "maximize": task.maximize},
        )

    @functools.cached_property
    def reference(self) -> ReferenceOutputs:
        """It shows whether the code still computes what it did when a checkpoint was saved."""
        own = own_references(self.config)
        functions = [own_code.find(own[key]) for key in FUNCTIONS if key in own]
        return ReferenceOutputs(self.model.module, self.metadata, self.task, *functions)

    def checked(self) -> Self:
        """Makes the checks that need every part, before anything is compiled or written."""
        config, step = self.config, self.step
        check_optimizer(config.optimizer, step.optimizer, step.shapes)
        if self.total_steps > MAX_STEPS:
            raise InputError(
                f"That is {self.total_steps:,} steps, and the limit is {MAX_STEPS:,}. "
                "Lower train.epochs, train.steps or train.tflop."
            )
        if (config.train.keep_best or config.train.patience) and "val" not in self.data.splits:
            raise InputError(
                "train.keep_best and train.patience choose by a val split, and never by test. This "
                "data has none: hold one out, with --config.data.val_fraction=0.1."
            )
        if config.runtime.writer:
            find_writer(config.runtime.writer)
        optimizer = step.optimizer.transformation()
        if self.reference.code.own:  # A fault in the user's code shows when the step is traced.
            batch, rows = self.loader.sample(np.zeros(1, int)), self.loader.sampler.largest_batch
            batch = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jax.typeof(x).dtype), batch
            )
            function = functools.partial(step.function, optimizer=optimizer)
            jax.eval_shape(
                function, step.shapes, batch, jax.random.key(0), constants=step.constants
            )
        return self

    def steps_for(self, config: ConfigDict) -> int:
        """Gives the number of steps that this config's epochs, steps or compute come to."""
        if config.train.tflop:
            return steps_within(config.train.tflop * 1e12, self)
        return total_steps(config, self.loader.sampler.steps_per_epoch)

    def within_budget(self, workdir: Path | None) -> Self:
        """Sets the length of a run that has `train.tflop`, now that its steps can be costed."""
        if not (tflop := self.config.train.tflop):
            return self

        def first_tflop() -> float:
            stored = runs.stored_run(workdir) if workdir else None
            return (stored.config | stored.first_length)["train.tflop"] if stored else 0

        first = hosts.on_primary(first_tflop)
        planned = steps_within(first * 1e12, self) if 0 < first < tflop else 0
        return self.with_config(self.config, steps_within(tflop * 1e12, self, planned)).checked()

    def with_config(self, config: ConfigDict, steps: int = 0) -> Self:
        """The experiment of a config that differs only in its seed and its `TRACED` settings."""
        sampler = dataclasses.replace(self.loader.sampler, seed=config.seed)
        optimizer = build_optimizer(
            config,
            sampler.steps_per_epoch,
            self.model.learning_rate_scales,
            steps or self.total_steps,
        )
        loader, step = (
            dataclasses.replace(self.loader, sampler=sampler),
            self.step.with_values(config.seed, optimizer),
        )
        other = dataclasses.replace(self, config=config, loader=loader, step=step)
        vars(other).update(_predict=self._predict, reference=self.reference)  # They are compiled.
        return other

    def describe(self) -> str:
        step, steps_per_epoch = self.step, self.loader.sampler.steps_per_epoch
        each = len(step.indices) // len(step.placement.mesh.local_devices) // step.micro_batches
        unit = "sentences" if self.metadata.reads_text else "images"
        return (
            f"Devices: {step.placement.describe()}, "
            f"each with {step.micro_batches} x {each} {unit} a step\n"
            f"Data:    {self.config.data.source}: {self.data.description}\n"
            f"Model:   {type(self.model.module).__name__}, {self.parameters:,} parameters\n"
            f"Steps:   {self.total_steps:,} ({steps_per_epoch:,} an epoch)"
        )
