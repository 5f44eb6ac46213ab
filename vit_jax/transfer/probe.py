"""A linear probe: a head that is trained on the backbone's cached features.

That takes so little time that it can be done once for each fold. So every image gets a prediction
from a head that never saw it, and the model itself is still trained on all of them.
"""

import dataclasses
import functools
import time
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.config import default_config, resolve
from vit_jax.config.builders import total_steps
from vit_jax.config.keys import flatten
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Batch, Loader, Sampler
from vit_jax.datasets.dataset import ImageData
from vit_jax.datasets.splitting import NO_FOLD, with_folds
from vit_jax.inference.evaluation import OutOfFold
from vit_jax.inference.image_runner import ImageRunner, inference_runtime, pick_head_inputs, picked
from vit_jax.messages import InputError
from vit_jax.models.backbone import recording_head
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.runtime.jaxprs import needed, product_flops
from vit_jax.tasks.task import Task
from vit_jax.training.optimizer import build_optimizer
from vit_jax.training.step import TrainState, train_step
from vit_jax.transfer.config import architecture_changes
from vit_jax.workdir.metadata import Weights

TASKS_THAT_FIT_ON_FEATURES = ("classification", "multi_label", "regression", "values")


def judges_each_image(task: Task) -> bool:
    """Says whether every image has a label, and a loss that does not depend on the others."""
    return task.labels in ("required", "tags") and not task.whole_batch


def comes_first(config: ConfigDict, task: Task) -> bool:
    """Says whether a run fine-tunes from a fitted head, and keeps that unless it does better."""
    return (
        bool(config.init_from)
        and config.transfer.method == "finetune"
        and config.transfer.from_probe
        and (config.task in TASKS_THAT_FIT_ON_FEATURES or task.fits_on_features)
        and judges_each_image(task)
        and not config.teacher
        and not config.data.labelled  # A val split would need more labels than that allows.
        and not architecture_changes(config)  # A changed model would give other features.
    )


def first_head_config(config: ConfigDict, task: Task) -> ConfigDict:
    """Returns the recipe for the head that fine-tuning starts from."""
    recipe = {
        "seed": config.seed,
        "data.balance_classes": config.data.balance_classes,
        "train.epochs": 50,
        "optimizer.learning_rate": 3e-3 if task.labels == "tags" else 1e-3,
    }
    return resolve(default_config(), recipe)


class Head(nn.Module):
    """The model's own last layer, alone. Its parameters have the same names as in the model."""

    features: int
    use_bias: bool
    gain: float

    @nn.compact
    def __call__(self, features: jax.Array, *, train: bool) -> jax.Array:
        return self.gain * nn.Dense(self.features, self.use_bias, name="head")(features)


def head_of(backbone: ImageRunner) -> Any:
    """Returns the model's head as a module. Refuses a model whose outputs are not its head's."""
    module: Any = backbone.module
    fit = backbone.preprocessing
    weights = dict(backbone.weights)
    if wraps_backbone(module):
        features = picked(module, fit, pick_head_inputs)
        maps = jax.eval_shape(features, unflatten_dict(weights, sep="/"), fit.noise(1))
        return module.head_alone(fit.shape, maps.shape[1:3])

    shape = weights["params/head/kernel"].shape
    weights["params/head/kernel"] = np.random.RandomState(0).normal(size=shape).astype(np.float32)
    is_unchanged = []

    def run(variables: Any, pixels: jax.Array) -> Any:
        with recording_head() as calls:
            outputs = module.apply(variables, fit.normalize(pixels), train=False)
        is_unchanged.append(outputs is calls[0][1])
        return outputs, calls[0][1]

    inputs = (unflatten_dict(weights, sep="/"), fit.noise(2))
    outputs, of_head = jax.eval_shape(run, *inputs)
    head = Head(shape[-1], "params/head/bias" in weights, gain=1.0)
    if all(is_unchanged):
        return head
    if outputs.shape == of_head.shape:  # A constant factor is fine: DeiT averages two heads.
        outputs, of_head = map(np.float64, jax.jit(run)(*inputs))
        gain = (outputs * of_head).sum() / (of_head * of_head).sum()
        if np.abs(outputs - gain * of_head).max() <= 1e-4 * np.abs(outputs).max():
            return head.clone(gain=float(f"{gain:.6g}"))
    raise InputError(
        'A linear probe needs a model whose outputs are those of its layer "head", and this one '
        "changes them afterwards. Use --config=finetune."
    )


def head_inputs(backbone: ImageRunner, images: ImageSplit, title: str) -> np.ndarray:
    """Returns what the head reads of each image: a vector, or for a wrapped backbone a map."""
    cached = backbone.cached_maps if wraps_backbone(backbone.module) else backbone.cached
    return cached(images, title, pick_head_inputs)


def pooled_features(backbone: ImageRunner, images: ImageSplit) -> np.ndarray:
    """Returns one vector for each image."""
    found = head_inputs(backbone, images, "Features")
    if not wraps_backbone(backbone.module):
        return found
    return np.stack(list(map(head_of(backbone).pooled, found)))


def features_as_inputs(key: jax.Array, batch: Batch) -> Batch:
    """A probe's `augment`. A task gives the model `batch["images"]`, which here are features."""
    return {"images": batch["features"], "targets": batch["targets"]}


@dataclasses.dataclass
class FeatureSplit:
    """A split whose examples have `features` in place of pixels. They are computed on first use."""

    images: ImageSplit
    backbone: ImageRunner
    name: str
    seconds: float = 0.0  # How long decoding and the backbone took.
    _features: np.ndarray | None = None
    streamed: ClassVar = False

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> dict[str, Any]:
        size = self.images.preprocessing.size
        return {"features": np.asarray(self.features[row]), "label": self.label(row), "size": size}

    def label(self, row: int) -> str:
        return self.images.label(row)

    def take(self, rows: np.ndarray) -> "FeatureSplit":
        return FeatureSplit(self.images.take(rows), self.backbone, self.name)

    @property
    def features(self) -> np.ndarray:
        if self._features is None:
            started = time.perf_counter()
            self._features = head_inputs(self.backbone, self.images, f"Features of {self.name}")
            self.seconds = self.images.seconds + time.perf_counter() - started
        return self._features


@dataclasses.dataclass(frozen=True)
class FittedHeads:
    weights: Weights  # Of the head that was trained on every image.
    thresholds: np.ndarray | None  # See `Task.thresholds`.
    out_of_fold: OutOfFold  # Each training image's outputs, from a head that never saw its fold.

    def with_thresholds(self, weights: dict[str, Any]) -> dict[str, Any]:
        if self.thresholds is None:
            return weights
        return weights | {"params/head/bias": weights["params/head/bias"] - self.thresholds}


@dataclasses.dataclass(frozen=True)
class Probe:
    head: Any
    task: Task
    data: ImageData
    splits: dict[str, FeatureSplit]
    _fitted: dict[str, FittedHeads] = dataclasses.field(default_factory=dict)  # By their config.

    @classmethod
    def of(
        cls, config: ConfigDict, task: Task, data: ImageData, module: nn.Module, weights: Weights
    ) -> Self:
        runtime = inference_runtime(config)
        precision = config.transfer.precision
        backbone = ImageRunner(module, weights, data.preprocessing, runtime, precision)
        splits = {
            name: FeatureSplit(images, backbone, name) for name, images in data.splits.items()
        }
        return cls(head_of(backbone), task, data, splits)

    def feature_flops(self) -> float:
        """Counts the one pass of each training image through the backbone."""
        train = self.splits["train"]
        backbone = train.backbone
        forward = picked(backbone.module, backbone.preprocessing, pick_head_inputs)
        variables = unflatten_dict(backbone.weights, sep="/")
        traced = jax.make_jaxpr(forward)(variables, train.images.pixels(np.zeros(1, int)))
        return product_flops(needed(traced)) * len(train)

    def fit(self, config: ConfigDict) -> FittedHeads:
        """Returns the heads that this config's optimiser gives. They are trained only once."""
        key = repr(flatten(config))
        if key not in self._fitted:
            examples = self.data.splits["train"].examples
            if "fold" not in examples.columns:
                examples = with_folds(examples, self.data.options, self.task.categorical)
            with own_code.blamed():
                self._fitted[key] = self._fit(config, examples.columns["fold"])
        return self._fitted[key]

    def _fit(self, config: ConfigDict, folds: np.ndarray) -> FittedHeads:
        train = self.splits["train"]
        task = self.task
        is_scored = folds != NO_FOLD
        # [heads, images]. The first head is trained on every image, and each other lacks one fold.
        is_used = (folds != np.arange(-1, folds.max() + 1)[:, None]) & is_scored
        is_used[0] = True
        states = self._train_side_by_side(config, is_used)

        def outputs_of(state: TrainState) -> Any:
            return self.head.apply(state.variables(), train.features, train=False)

        outputs = np.asarray(jax.vmap(outputs_of)(states))[folds + 1, np.arange(len(folds))]
        weights = {name: np.asarray(x)[0] for name, x in states.weights().items()}
        targets = np.asarray(task.targets([train.label(row) for row in range(len(train))]))
        thresholds = None
        if task.thresholds and self.head.use_bias:
            thresholds = task.thresholds(outputs[is_scored], targets[is_scored])
        if thresholds is not None:
            thresholds = thresholds / self.head.gain
            # A fold is scored by thresholds that were set without it, so that none flatters it.
            of_folds = [task.thresholds(outputs[used], targets[used]) for used in is_used[1:]]
            outputs = outputs - np.stack(of_folds)[folds]
        return FittedHeads(weights, thresholds, OutOfFold(train.images.hashes, outputs))

    def _train_side_by_side(self, config: ConfigDict, is_used: np.ndarray) -> TrainState:
        """Trains one head for each row of `is_used`, on the images that the row marks."""
        train = self.splits["train"]
        keys = config.train
        balance = config.data.balance_classes
        sampler = Sampler(train.images.labels, keys.batch_size, config.seed, balance=balance)
        loader = Loader(train, self.task.collate, sampler)
        indices = np.arange(sampler.largest_batch)
        optimizer = build_optimizer(config, sampler.steps_per_epoch).transformation()
        step = functools.partial(
            train_step,
            model=self.head,
            task=self.task,
            optimizer=optimizer,
            augment=features_as_inputs,
            ema_decay=keys.ema_decay,
            precision=keys.precision,
        )

        def one_step(state: TrainState, mask: jax.Array, batch: Batch) -> TrainState:
            after, _ = step(state, batch | {"example_mask": mask}, jax.random.key(0))
            return optax.tree.where(mask.any(), after, state)

        init = functools.partial(self.head.init, train=False)
        zeros = optax.tree.zeros_like(jax.eval_shape(init, jax.random.key(0), train.features[:1]))
        create = jax.vmap(lambda _: TrainState.create(zeros, optimizer, ema=keys.ema_decay > 0))
        states = create(np.arange(len(is_used)))
        all_steps = jax.jit(jax.vmap(one_step, (0, 0, None)))
        for number in range(total_steps(config, sampler.steps_per_epoch)):
            batch = loader.batch(number, indices)
            rows = np.resize(sampler.rows(number), len(indices))
            states = all_steps(states, batch["example_mask"][None] & is_used[:, rows], batch)
        return states
