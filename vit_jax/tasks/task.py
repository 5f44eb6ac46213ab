"""A task is an objective: its targets, its loss, its metrics and its predictions.

A training step calls `collate`, `views`, `forward` and `metrics`, in that order. An evaluation
calls `evaluate`. To change a loss, edit a task's `loss`. To add a metric, return one more entry
from `loss` (for training) or from `scores` (for a held-out split).
"""

import abc
import inspect
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vit_jax import own_code
from vit_jax.messages import InputError

Metrics = dict[str, Average]  # Totals and counts, which add up over batches and devices.
Predict = Callable[[Any, str], Iterable[Any]]  # From a split and a title to batches of outputs.


class Augment(Protocol):
    """The config's augmentation. Each `view` draws other changes. `gently`, it shifts and flips.

    `area` is the least and the most of the image that its crop shows, and `scale` the view's side
    as a fraction of the model's, in whole patches.
    """

    def __call__(
        self,
        pixels: jax.Array,
        targets: jax.Array,
        view: int,
        *,
        gently: bool = False,
        area: tuple[float, float] | None = None,
        scale: float = 1.0,
    ) -> tuple[jax.Array, jax.Array]: ...


class Task(abc.ABC):
    """Write `study`, `targets` and `loss`. The rest has defaults.

    An annotated attribute with a default, such as `margin: float = 1.0`, becomes the config key
    `loss.margin`. Those, and whatever `study` sets, are stored with the model.
    """

    names: list[str]  # What each of the model's outputs stands for. `study` sets it.
    main_score: str = "loss"  # The one of `scores` by which runs are compared,
    maximize: bool = False  # and whether more of it is better.
    categorical: bool = False  # Whether the labels are classes, which splits keep in proportion.
    # "required"; "optional", where images without one are trained on too; "tags", as `a;b`; or
    # "masks", for a subclass of `Segmentation`.
    labels: str = "required"
    whole_batch: bool = False  # Whether `loss` must see the batch at once, to compare images.
    slow_to_score: bool = False  # If so, the test split is scored only at the end of a run.
    limits: ClassVar[dict[str, tuple[float, float]]] = {}  # Of the settings of a built-in task.
    finished: str = "outputs"  # What `finish` gives. It names the output of an ONNX file.

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    @classmethod
    def settings(cls) -> dict[str, Any]:
        """The attributes that are `loss` keys, with their defaults."""
        names = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
        new = [n for n in names if n not in (*inspect.get_annotations(Task), "label_smoothing")]
        return {n: x for n in new if isinstance(x := getattr(cls, n, None), int | float | str)}

    @abc.abstractmethod
    def study(self, labels: list[str]) -> None:
        """Sees each training image's label, as text, before anything else. It sets `names`."""

    @abc.abstractmethod
    def targets(self, labels: list[str]) -> np.ndarray:
        """Turns labels into numbers, with a row for each."""

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        """Makes a batch on the host: each of the examples' arrays is stacked, beside `targets`."""
        arrays = [name for name, value in examples[0].items() if isinstance(value, np.ndarray)]
        batch = {name: np.stack([example[name] for example in examples]) for name in arrays}
        return batch | {"targets": np.asarray(self.targets([x["label"] for x in examples]))}

    def helper(self, model: nn.Module, size: tuple[int, int]) -> nn.Module | None:
        """Layers that only training needs, such as a decoder. They are no part of the MODEL."""
        return None

    def initial_state(self) -> dict[str, Any]:
        """Arrays that change during training, and not by gradients. Each checkpoint saves them.

        `views`, `forward` and `metrics` find them as `batch["state"]`, beside `batch["step"]` and
        `batch["progress"]`, which goes from 0 to 1 over the run.
        """
        return {}

    def next_state(self, state: dict[str, Any], means: dict[str, jax.Array]) -> dict[str, Any]:
        """Gives the state after a step, from the means of `loss` over the batch on all devices.

        A value of `loss` that is named like a part of the state may have any shape for each image,
        and is not logged.
        """
        return state

    def views(self, batch: dict[str, Any], augment: Augment) -> dict[str, Any]:
        """What `forward` gets of a batch, which has `pixels`, `targets` and a random key each."""
        pixels, targets = augment(batch["pixels"], batch["targets"], 0)
        return {"pixels": pixels, "targets": targets}

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        """The training pass, as arrays with a row for each image. `model` has its weights.

        `batch` has the `views`, and the `helper` with its weights. Beside any `...pixels`, which
        go from 0 to 255, it has the normalised `...images`. Its `average` is the model with the
        moving average of its weights, or without `train.ema_decay` the model itself. Its
        `average_helper` is the same for the helper.
        """
        return model(batch["images"], train=True)

    @abc.abstractmethod
    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """Gives a value for each image, by name.

        All are logged. The mean of "loss" is minimised.
        """

    def metrics(self, outputs: Any, batch: dict[str, Any]) -> Metrics:
        """A batch's totals and counts. By default each example counts once, and padding not at all.

        Override it to count tokens or pixels instead. A total may be an array, for `summarize`.
        In evaluation, `batch` has only `targets` and `example_mask`.
        """
        mask, name = batch["example_mask"], type(self).__name__
        values = self.loss(outputs, batch["targets"])
        if not isinstance(values, dict) or "loss" not in values:
            raise InputError(f'{name}.loss must return a dict of values, with one called "loss".')
        wide = {key: x for key, x in values.items() if key in self.initial_state()}
        values = {key: x for key, x in values.items() if key not in wide}
        for key, value in values.items():
            if jnp.shape(value) != mask.shape and not (self.whole_batch and jnp.ndim(value) == 0):
                raise InputError(
                    f"{name}.loss gave {key!r} the shape {jnp.shape(value)}. For {len(mask)} "
                    f"images it must be {mask.shape}: a value for each, and not their mean. "
                    "A loss that compares images with each other needs whole_batch = True."
                )
        each = {key: jnp.broadcast_to(x, mask.shape).astype("float32") for key, x in values.items()}
        return {key: Average.from_model_output(value, mask) for key, value in each.items()} | {
            key: Average(jax.vmap(jnp.where, (0, 0, None))(mask, x, 0.0).sum(axis=0), mask.sum())
            for key, x in wide.items()
        }

    def summarize(self, totals: Metrics) -> dict[str, float]:
        """Turns `metrics` that have been added up into the numbers to report: by default, means."""
        state = self.initial_state()
        return {
            name: float(x.total / x.count)
            for name, x in totals.items()
            if x.count and name not in state
        }

    def evaluate(self, predict: Predict, splits: dict[str, Any]) -> dict[str, float]:
        """Scores each held-out split during training. The names are SPLIT_SCORE."""
        return {
            f"{name}_{key}": value
            for name, split in splits.items()
            if name != "train"
            for key, value in self.score_split(predict(split, f"Evaluating {name}"), split).items()
        }

    def score_split(self, outputs: Iterable[np.ndarray], split: Any) -> dict[str, float]:
        """Scores one split.

        `scores` gets all of it, if overridden. Otherwise `metrics` are summed.
        """
        labels = [split.label(row) for row in range(len(split))]
        with own_code.blamed():
            if type(self).scores is Task.scores and not self.whole_batch:
                found = self.summarize(self._totals(outputs, labels))
            else:
                found = self.scores(np.concatenate(list(outputs)), np.asarray(self.targets(labels)))
        try:
            scores = {str(name): float(value) for name, value in found.items()}
        except (TypeError, AttributeError, ValueError):
            raise InputError(
                f"{type(self).__name__}.scores must return a dict of numbers."
            ) from None
        # A score that is not defined on this split is left out. The loss stays, to show divergence.
        kept = {name: x for name, x in scores.items() if math.isfinite(x) or name == "loss"}
        return kept | {"examples": len(split)}

    def _totals(self, outputs: Iterable[np.ndarray], labels: list[str]) -> Metrics:
        totals: Metrics = {}
        for part in outputs:
            some, labels = labels[: len(part)], labels[len(part) :]
            batch = {
                "targets": jnp.asarray(self.targets(some)),
                "example_mask": np.ones(len(some), bool),
            }
            found = jax.tree.map(np.float64, self.metrics(jnp.asarray(part), batch))
            totals = jax.tree.map(np.add, totals, found) if totals else found
        return totals

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Scores a whole held-out split from its outputs: by default, the means of `loss`."""
        values = self.loss(jax.numpy.asarray(outputs), jax.numpy.asarray(targets))
        return {
            name: float(np.mean(value))
            for name, value in values.items()
            if name not in self.initial_state()
        }

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        """What the `evaluate` command gives beside the scores."""
        return {}

    def thresholds(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        """Gives a number to take off each output, from a probe's out-of-fold outputs, or None."""
        return None

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, jax.Array]:
        """Gives the report normalised images by title. `outputs` are given if there is a helper."""
        return {"Training images, as augmented": batch["images"]}

    def finish(self, outputs: Any) -> Any:
        """From the model's outputs to what a user wants. Exports trace it, so use `jax.numpy`."""
        return outputs

    def predictions(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        """What `predict` gives for each image."""
        rows = np.asarray(self.finish(outputs)).tolist()
        return [dict(zip(self.names, row, strict=True)) for row in rows]


def first_context(task: Task) -> dict[str, Any]:
    """What a batch has beside its examples at the first step, for a check or a drawing."""
    context = {"step": 0, "progress": 0.0, "state": task.initial_state()}
    return jax.tree.map(jnp.asarray, context)


def as_plain(tree: Any) -> Any:
    """Replaces arrays by lists and Python's numbers, as JSON takes them."""
    return json.loads(json.dumps(tree, default=lambda array: array.tolist()))
