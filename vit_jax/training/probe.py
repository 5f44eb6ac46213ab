"""A linear probe: a head that is trained on the backbone's cached features.

That takes so little time that it can be done once for each fold. So every image gets a prediction
from a head that never saw it, and the model itself is still trained on all of them.
"""

import dataclasses
import functools
import time
from typing import Any, ClassVar

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from vit_jax.config.builders import total_steps
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Batch, Loader, Sampler
from vit_jax.data.splitting import NO_FOLD
from vit_jax.inference.image_runner import ImageRunner, pick_head_inputs, picked
from vit_jax.messages import InputError
from vit_jax.models.backbone import recording_head
from vit_jax.models.segmenter import SegmentationHead, Segmenter
from vit_jax.tasks import Task
from vit_jax.training.optimizer import build_optimizer
from vit_jax.training.step import TrainState, train_step


class Head(nn.Module):
    """The model's own last layer, alone. Its parameters have the same names as in the model."""

    features: int
    use_bias: bool
    gain: float

    @nn.compact
    def __call__(self, features: jax.Array, *, train: bool) -> jax.Array:
        return self.gain * nn.Dense(self.features, self.use_bias, name="head")(features)


class DenseHead(nn.Module):
    """The same for a segmenter."""

    head: SegmentationHead

    def __call__(self, features: jax.Array, *, train: bool) -> jax.Array:
        return self.head(features, train=train)

    @property
    def pixel_values(self) -> int:
        """How many of each patch's features are its pixels, which come first."""
        return self.head.side**2 * self.head.channels


def suits(task: Task) -> bool:
    """Says whether a task is one of labelled images, each judged alone by the model's outputs."""
    is_plain = all(
        getattr(type(task), hook) is getattr(Task, hook) for hook in ("views", "forward", "helper")
    )
    return is_plain and task.labels in ("required", "tags") and not task.whole_batch


def head_of(backbone: ImageRunner) -> Any:
    """Refuses a model whose outputs are not its head's, up to a constant factor."""
    if isinstance(module := backbone.module, Segmenter):
        shape = backbone.preprocessing.shape
        features = picked(module, backbone.preprocessing, pick_head_inputs)
        variables = unflatten_dict(backbone.weights, sep="/")
        found = jax.eval_shape(features, variables, backbone.preprocessing.noise(1))
        return DenseHead(module.head_for(shape, found.shape[1:3], parent=None))
    weights, fit, is_plain = dict(backbone.weights), backbone.preprocessing, []
    random = np.random.RandomState(0)
    shape = weights["params/head/kernel"].shape
    weights["params/head/kernel"] = random.normal(size=shape).astype(np.float32)

    def run(variables: Any, pixels: jax.Array) -> Any:
        with recording_head() as calls:
            outputs = backbone.module.apply(variables, fit.normalize(pixels), train=False)
        is_plain.append(outputs is calls[0][1])
        return outputs, calls[0][1]

    inputs = unflatten_dict(weights, sep="/"), fit.noise(2)
    outputs, of_head = jax.eval_shape(run, *inputs)
    head = Head(shape[-1], "params/head/bias" in weights, gain=1.0)
    if all(is_plain):
        return head
    if outputs.shape == of_head.shape:  # DeiT, for one, takes the mean of two heads.
        outputs, of_head = map(np.float64, jax.jit(run)(*inputs))
        gain = (outputs * of_head).sum() / (of_head * of_head).sum()
        if np.abs(outputs - gain * of_head).max() <= 1e-4 * np.abs(outputs).max():
            return head.clone(gain=float(f"{gain:.6g}"))
    raise InputError(
        'A linear probe needs a model whose outputs are those of its layer "head", and this one '
        "changes them afterwards. Use --config=finetune."
    )


def features_as_inputs(key: jax.Array, batch: Batch) -> Batch:
    """A probe's `augment`. A task gives the model `batch["images"]`, which here are features."""
    return {"images": batch["features"], "targets": batch["targets"]}


@dataclasses.dataclass
class FeatureSplit:
    """A split whose examples have `features` in place of pixels. They are computed on first use."""

    images: ImageSplit
    backbone: ImageRunner
    name: str
    seconds: float = 0.0  # That decoding and the backbone took.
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

    @functools.cached_property
    def features(self) -> np.ndarray:
        started = time.perf_counter()
        cached = self.backbone.cached_maps if self.images.examples.dense else self.backbone.cached
        features = cached(self.images, f"Features of {self.name}", pick_head_inputs)
        self.seconds = self.images.seconds + time.perf_counter() - started
        return features


@dataclasses.dataclass(frozen=True)
class FittedHeads:
    weights: dict[str, np.ndarray]  # Of the head that was trained on every image.
    thresholds: np.ndarray | None  # See `Task.thresholds`.
    outputs: np.ndarray  # Each training image's, from the head that did not see its fold.


@dataclasses.dataclass(frozen=True)
class Probe:
    head: Any
    splits: dict[str, FeatureSplit]

    def fit(self, config: ConfigDict, task: Task, folds: np.ndarray) -> FittedHeads:
        """Trains a head without each fold, and one with all, side by side, by this config."""
        train, keys = self.splits["train"], config.train
        sampler = Sampler(
            train.images.labels, keys.batch_size, config.seed, balance=config.data.balance_classes
        )
        loader, indices = Loader(train, task.collate, sampler), np.arange(sampler.largest_batch)
        optimizer = build_optimizer(config, sampler.steps_per_epoch).transformation()
        options = {
            "augment": features_as_inputs,
            "ema_decay": keys.ema_decay,
            "precision": keys.precision,
        }

        def one_step(state: TrainState, mask: jax.Array, batch: Batch) -> TrainState:
            batch, key = batch | {"example_mask": mask}, jax.random.key(0)
            after = train_step(
                state, batch, key, model=self.head, task=task, optimizer=optimizer, **options
            )[0]
            return optax.tree.where(mask.any(), after, state)

        zeros = optax.tree.zeros_like(
            jax.eval_shape(
                functools.partial(self.head.init, train=False),
                jax.random.key(0),
                train.features[:1],
            )
        )
        left_out = np.arange(-1, folds.max() + 1)  # The first head leaves out nothing.
        is_used = (folds != left_out[:, None]) & (scored := folds != NO_FOLD)
        is_used[0] = True
        states = jax.vmap(lambda _: TrainState.create(zeros, optimizer, ema=keys.ema_decay > 0))(
            left_out
        )
        step = jax.jit(jax.vmap(one_step, (0, 0, None)))
        for number in range(total_steps(config, sampler.steps_per_epoch)):
            batch, rows = (
                loader.batch(number, indices),
                np.resize(sampler.rows(number), len(indices)),
            )
            states = step(states, batch["example_mask"][None] & is_used[:, rows], batch)

        def outputs_of(state: TrainState) -> Any:
            return self.head.apply(state.variables(), train.features, train=False)

        outputs = np.asarray(jax.vmap(outputs_of)(states))[folds + 1, np.arange(len(folds))]
        weights = {name: np.asarray(x)[0] for name, x in states.weights().items()}
        targets = np.asarray(task.targets([train.label(row) for row in range(len(train))]))
        if (
            not self.head.use_bias
            or (thresholds := task.thresholds(outputs[scored], targets[scored])) is None
        ):
            return FittedHeads(weights, None, outputs)
        # A fold is scored by thresholds that were set without it, so that they do not flatter it.
        cuts: Any = [task.thresholds(outputs[used], targets[used]) for used in is_used[1:]]
        return FittedHeads(weights, thresholds / self.head.gain, outputs - np.stack(cuts)[folds])
