"""Any task on pictures: it reads and augments them, and runs the model on the held-out ones."""

import abc
import bisect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vit_jax.data.batches import Sampler
from vit_jax.data.images.augment import Augmentation
from vit_jax.data.images.examples import NO_LABEL, sample
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.data.images.splits import ImageData, Split
from vit_jax.inference.familiarity import MOST_REMEMBERED, Familiarity
from vit_jax.inference.image_runner import forward_of, run_over, the_head_inputs
from vit_jax.inference.scoring import score
from vit_jax.inference.training_pass import TrainingPass
from vit_jax.jobs.growing import first_steps, resized, training_sizes
from vit_jax.jobs.job import TRAINING_ONLY, Batch, Job, JobOptions, Metrics, Variables
from vit_jax.messages import InputError, listed
from vit_jax.parallel.micro_batch import cpu_micro_batch
from vit_jax.parallel.placement import Placement
from vit_jax.tasks import Task
from vit_jax.workdir.exported import FAMILIARITY_FILE
from vit_jax.workdir.metadata import Weights

MOST_CLASSES_SHOWN = 30


class Start(abc.ABC):
    """Where a model's architecture and first weights come from."""

    module: nn.Module
    geometry: Preprocessing  # Enough to read the pictures. `inputs_for` adds the normalisation.
    fingerprints: dict[str, str]
    is_pretrained = False
    is_classifier = False  # Whether it can do the task before any training.

    @abc.abstractmethod
    def inputs_for(self, train: Split) -> tuple[Any, Preprocessing]:
        """The arrays that `init` needs, and the model's whole preprocessing."""

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any, preprocessing: Preprocessing) -> Variables: ...

    def rate_scale(self, name: str) -> float:
        return 1.0


class ImageJob(Job):
    def __init__(
        self,
        task: Task,
        data: ImageData,
        start: Start,
        augmentation: Augmentation,
        options: JobOptions,
    ) -> None:
        self.task, self.data, self.start, self.options = task, data, start, options
        self.module, self.splits = start.module, data.splits
        train = data.splits["train"]
        self.init_inputs, self.preprocessing = start.inputs_for(train)
        helper = task.helper(self.module, self.preprocessing.size)
        self.passing = TrainingPass(
            task, helper, augmentation, self.preprocessing, options.precision
        )
        self.sampler = Sampler(
            train.labels, options.batch_size, options.seed, options.repeats, options.balance_classes
        )
        self.cpu_micro_batch = cpu_micro_batch(self.module, self.preprocessing.size)
        self.sizes = training_sizes(options.image_sizes, self.preprocessing.size, self.module)
        self.streamed, self.loading_seconds = train.streamed, train.seconds
        self.paired = bool(augmentation.mixup_alpha or augmentation.cutmix_alpha)
        self.whole_batch, self.starts_trained = task.whole_batch, start.is_classifier

        sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
        rows, columns = self.preprocessing.size
        kind = "classes" if task.categorical else "output(s)"
        self.description = f"{sizes} images of {rows}x{columns}" + ", streamed" * self.streamed
        if hidden := int((train.labels == NO_LABEL).sum()):
            self.description += f", {len(train) - hidden:,} of the first with labels"
        if task.names:
            self.description += f", {len(task.names)} {kind}: "
            self.description += listed(task.names, MOST_CLASSES_SHOWN).replace("\n  ", ", ")[2:]

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        variables = self.start.init(key, inputs, self.preprocessing)
        if self.passing.helper is None:
            return variables
        views = self._sample_views(self.preprocessing.size)
        return self.passing.with_helper(jax.random.fold_in(key, 1), self.module, variables, views)

    def _sample_views(self, size: tuple[int, int]) -> Batch:
        rest = {"place": np.arange(2), "real": np.ones(2, bool), "canvas": np.zeros((2, *size))}
        return self.augment(
            jax.random.key(0), jax.tree.map(jnp.asarray, self.sample_batch() | rest)
        )

    def rate_scale(self, name: str) -> float:
        return 1.0 if name.startswith(TRAINING_ONLY) else self.start.rate_scale(name)

    def prepare(self, placement: Placement) -> None:
        self._outputs = forward_of(self.module, self.preprocessing, placement)
        self._head_inputs = forward_of(self.module, self.preprocessing, placement, the_head_inputs)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        texts = ["" if label == NO_LABEL else self.data.class_names[label] for label in labels]
        return np.asarray(self.task.targets(texts))

    def read(self, rows: np.ndarray, step: int) -> Batch:
        train, epoch = self.splits["train"], step // self.sampler.steps_per_epoch
        batch = {
            "pixels": train.pixels(rows),
            "labels": train.labels[rows],
            "targets": self.targets(train.labels[rows]),
            "visits": (rows + epoch).astype(np.int32),
        }
        size = self.sizes[bisect.bisect(first_steps(len(self.sizes), self.planned_steps), step) - 1]
        if size != self.preprocessing.size:  # The step is compiled for each shape of its inputs.
            batch["canvas"] = np.zeros((len(rows), *size), bool)
        return batch

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        views = self.passing.views(key, batch) | {"real": batch["real"]}
        for name in views:
            if name.endswith("pixels") and "canvas" in batch:
                views[name] = resized(views[name], batch["canvas"].shape[1:])
        return views

    def call(self, model: Any, inputs: Any, batch: Batch) -> Any:
        return self.task.forward(model, self.passing.inputs(model, batch) | {"loss_inputs": inputs})

    def metrics(self, outputs: Any, batch: Batch) -> Metrics:
        real, name = batch["real"], type(self.task).__name__
        values = self.task.loss(outputs, batch["targets"])
        if not isinstance(values, dict) or "loss" not in values:
            raise InputError(f'{name}.loss must return a dict of values, with one called "loss".')
        shapes = [real.shape, *[()] * self.whole_batch]
        for key, value in values.items():
            if jnp.shape(value) not in shapes:
                raise InputError(
                    f"{name}.loss gave {key!r} the shape {jnp.shape(value)}. For {len(real)} "
                    f"pictures it must be {real.shape}: a value for each, and not their mean. "
                    "A loss that compares pictures with each other needs whole_batch = True."
                )
        each = {key: jnp.broadcast_to(x, real.shape).astype("float32") for key, x in values.items()}
        return {key: Average.from_model_output(value, real) for key, value in each.items()}

    def training_flops(self, state: Any, steps: int) -> float:
        def cost(size: tuple[int, int]) -> float:
            rows = self.rows(0)[: None if self.whole_batch else 2]
            batch = self.read(rows, 0) | {"place": np.arange(len(rows)), "real": rows >= 0}
            batch["canvas"] = np.zeros((len(rows), *size))
            views = jax.eval_shape(self.augment, jax.random.key(0), batch)
            return self.step_flops(
                state, views, lambda: jax.jit(self.augment)(jax.random.key(0), batch)
            )

        costs = {size: cost(size) for size in set(self.sizes)}
        bounds = [*first_steps(len(self.sizes), self.planned_steps), steps]
        seen = np.diff([self.sampler.examples_in(min(bound, steps)) for bound in bounds])
        return sum(costs[size] * int(count) for size, count in zip(self.sizes, seen, strict=True))

    def evaluate(self, variables: Variables, *, last: bool) -> dict[str, float]:
        scores: dict[str, float] = {}
        for name, split in self.splits.items():
            if name != "train":
                found = score(self.task, self.outputs(variables, name), self.targets(split.labels))
                scores |= {f"{name}_{key}": value for key, value in found.items()}
        return scores

    def outputs(self, variables: Variables, name: str) -> np.ndarray:
        return run_over(self._outputs, variables, self.splits[name], f"Evaluating {name}")

    def companions(self, variables: Variables) -> dict[str, Weights]:
        if not (self.start.is_pretrained and self.task.names):
            return {}
        labels = self.splits["train"].labels
        known = np.flatnonzero(labels != NO_LABEL)
        rows = known[sample(labels[known] * self.task.categorical, MOST_REMEMBERED, seed=0)]
        trained = self.features_of(variables, "train", rows)
        held_out = trained[:0]
        if "val" in self.splits:
            rows = sample(np.zeros(len(self.splits["val"]), int), MOST_REMEMBERED, seed=0)
            held_out = self.features_of(variables, "val", rows)
        return {FAMILIARITY_FILE: vars(Familiarity.fit(trained, held_out))}

    def features_of(self, variables: Variables, name: str, rows: np.ndarray) -> np.ndarray:
        split = self.splits[name].take(rows)
        return run_over(self._head_inputs, variables, split, f"Features of {name}")
