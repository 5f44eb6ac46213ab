"""A task is an objective: its targets, its loss, its metrics and its predictions.

A training step calls `collate`, `views`, `forward` and `metrics`, in that order. An evaluation
calls `evaluate`. To change a loss, edit a task's `loss`. To add a metric, return one more entry
from `loss` (for training) or from `scores` (for a held-out split).
"""

import abc
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Protocol, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.data.augment import Augmentation
from vit_jax.messages import InputError

Metrics = dict[str, Average]  # Totals and counts, which add up over batches and devices.
Predict = Callable[[Any, str], Iterable[Any]]  # From a split and a title to batches of outputs.


class Augment(Protocol):
    """The config's augmentation. Each `view` draws other changes. `gently` only shifts and flips.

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
    """What a model learns. A subclass writes `study`, `targets` and `loss`; the rest has defaults.

    An annotated attribute with a default, such as `margin: float = 1.0`, becomes the config key
    `loss.margin`. Those attributes, and whatever `study` sets, are stored with the model.
    """

    names: list[str]  # What each of the model's outputs stands for. `study` sets it.
    main_score: str = "loss"  # The one of `scores` by which runs are compared.
    maximize: bool = False  # Whether more of the main score is better.
    categorical: bool = False  # Whether the labels are classes, which splits keep in proportion.
    # "required"; "optional", where images without one are trained on too; or "tags", as in `a;b`.
    labels: str = "required"
    whole_batch: bool = False  # Whether `loss` must see the batch at once, to compare images.
    slow_to_score: bool = False  # If so, the test split is scored only at the end of a run.
    score_in_batches: bool = False  # Whether to sum `metrics` in place of calling `scores`.
    fits_on_features: bool = False  # Whether fine-tuning may first fit the head alone, by `loss`.
    finished: str = "outputs"  # What `finish` returns. It names the output of an ONNX file.
    limits: ClassVar[dict[str, tuple[float, float]]] = {}  # Of the settings of a built-in task.
    augmentation: ClassVar[type[Augmentation]] = Augmentation
    resize: ClassVar[str] = ""  # The only `data.resize` that the targets allow, if there is one.
    # Two methods that a task may add. `thresholds(outputs, targets)` returns a number to take off
    # each output, from held-out outputs. `wrap_backbone(module)` returns the task's own model
    # around a module that has no head.
    thresholds: Any = None
    wrap_backbone: Any = None

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    @classmethod
    def settings(cls) -> dict[str, Any]:
        """Returns the attributes that are `loss` keys, with their defaults."""
        names = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
        reserved = (*inspect.get_annotations(Task), "label_smoothing")
        defaults = {name: getattr(cls, name, None) for name in names if name not in reserved}
        return {name: x for name, x in defaults.items() if isinstance(x, int | float | str)}

    @classmethod
    def from_config(cls, config: ConfigDict, **attributes: Any) -> Self:
        """Makes the task. A built-in task may refuse keys here, or add attributes from them."""
        return cls(**attributes)

    @abc.abstractmethod
    def study(self, labels: list[str]) -> None:
        """Sets `names` from the training images' labels, which are text. This is called first."""

    @abc.abstractmethod
    def targets(self, labels: list[str]) -> np.ndarray:
        """Turns labels into numbers, with a row for each."""

    @abc.abstractmethod
    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns values by name, each for every image. All are logged, and "loss" is minimised."""

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        """Makes a batch on the host: each of the examples' arrays is stacked, beside `targets`."""
        arrays = [name for name, value in examples[0].items() if isinstance(value, np.ndarray)]
        batch = {name: np.stack([example[name] for example in examples]) for name in arrays}
        return batch | {"targets": np.asarray(self.targets([x["label"] for x in examples]))}

    def views(self, batch: dict[str, Any], augment: Augment) -> dict[str, Any]:
        """Returns what `forward` gets of a batch, which has `pixels`, `targets` and random `keys`.

        Pixels go from 0 to 255. For each view called `pixels` or `NAME_pixels`, `forward` also
        gets the normalised `images` or `NAME_images`.
        """
        pixels, targets = augment(batch["pixels"], batch["targets"], 0)
        return {"pixels": pixels, "targets": targets}

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        """Returns the training pass's outputs, with a row for each image. `model` has its weights.

        Beside the views, `batch` has the `helper` with its weights. Its `average` is the model with
        the moving average of its weights, or without `train.ema_decay` the model itself. Its
        `average_helper` is the same for the helper.
        """
        return model(batch["images"], train=True)

    def helper(self, model: nn.Module, size: tuple[int, int]) -> nn.Module | None:
        """Returns layers that only training needs, such as a decoder. The MODEL lacks them."""
        return None

    def initial_state(self) -> dict[str, Any]:
        """Returns arrays that change during training, and not by gradients. Checkpoints save them.

        `views`, `forward` and `metrics` find them as `batch["state"]`, beside `batch["step"]` and
        `batch["progress"]`, which goes from 0 to 1 over the run.
        """
        return {}

    def next_state(self, state: dict[str, Any], means: dict[str, jax.Array]) -> dict[str, Any]:
        """Returns the state after a step, from the means of `loss` over the batch on all devices.

        A value of `loss` that is named like a part of the state may have any shape for each image,
        and is not logged.
        """
        return state

    def metrics(self, outputs: Any, batch: dict[str, Any]) -> Metrics:
        """Returns a batch's totals and counts. Each example counts once, and padding not at all.

        Override this to count tokens or pixels instead. A total may be an array, for `summarize`.
        In evaluation, `batch` has only `targets` and `example_mask`.
        """
        mask = batch["example_mask"]
        task_name = type(self).__name__
        values = self.loss(outputs, batch["targets"])
        if not isinstance(values, dict) or "loss" not in values:
            raise InputError(f'{task_name}.loss must return a dict, with a value called "loss".')
        metrics = {}
        for name, value in values.items():
            if name in self.initial_state():
                masked = jax.vmap(jnp.where, (0, 0, None))(mask, value, 0.0)
                metrics[name] = Average(masked.sum(axis=0), mask.sum())
            elif jnp.shape(value) == mask.shape or (self.whole_batch and jnp.ndim(value) == 0):
                each = jnp.broadcast_to(value, mask.shape).astype("float32")
                metrics[name] = Average.from_model_output(each, mask)
            else:
                raise InputError(
                    f"{task_name}.loss gave {name!r} the shape {jnp.shape(value)}. For {len(mask)} "
                    f"images it must be {mask.shape}: a value for each, and not their mean. "
                    "A loss that compares images with each other needs whole_batch = True."
                )
        return metrics

    def summarize(self, totals: Metrics) -> dict[str, float]:
        """Turns `metrics` that have been added up into the numbers to report: by default, means."""
        reported = {name: x for name, x in totals.items() if name not in self.initial_state()}
        return {name: float(x.total / x.count) for name, x in reported.items() if x.count}

    def evaluate(self, predict: Predict, splits: dict[str, Any]) -> dict[str, float]:
        """Scores each held-out split during training. The names are SPLIT_SCORE."""
        scores = {}
        for name in (name for name in splits if name != "train"):
            outputs = predict(splits[name], f"Evaluating {name}")
            for key, value in self.score_split(outputs, splits[name]).items():
                scores[f"{name}_{key}"] = value
        return scores

    def score_split(self, outputs: Iterable[np.ndarray], split: Any) -> dict[str, float]:
        """Scores one split, from the model's outputs in batches."""
        labels = [split.label(row) for row in range(len(split))]
        with own_code.blamed():
            if self.score_in_batches:
                found = self.summarize(self._summed_metrics(outputs, labels))
            else:
                found = self.scores(np.concatenate(list(outputs)), np.asarray(self.targets(labels)))
        try:
            scores = {str(name): float(value) for name, value in found.items()}
        except (TypeError, AttributeError, ValueError):
            name = type(self).__name__
            raise InputError(f"{name}.scores must return a dict of numbers.") from None
        # A score that is not defined on this split is left out. The loss stays, to show divergence.
        kept = {name: x for name, x in scores.items() if math.isfinite(x) or name == "loss"}
        return kept | {"examples": len(split)}

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Scores a whole held-out split from its outputs: by default, the means of `metrics`."""
        return self.summarize(self._held_out_metrics(outputs, targets))

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        """Returns what the `evaluate` command gives beside the scores."""
        return {}

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, jax.Array]:
        """Returns the report's normalised images by title. With a helper, `outputs` are given."""
        return {"Training images, as augmented": batch["images"]}

    def finish(self, outputs: Any) -> Any:
        """Turns the model's outputs into what a user wants. Exports trace this: use `jax.numpy`."""
        return outputs

    def predictions(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        """Returns what `predict` gives for each image."""
        rows = np.asarray(self.finish(outputs)).tolist()
        return [dict(zip(self.names, row, strict=True)) for row in rows]

    def _held_out_metrics(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        batch = {"targets": jnp.asarray(targets), "example_mask": np.ones(len(outputs), bool)}
        return jax.tree.map(np.float64, self.metrics(jnp.asarray(outputs), batch))

    def _summed_metrics(self, outputs: Iterable[np.ndarray], labels: list[str]) -> Metrics:
        totals: Metrics = {}
        start = 0
        for batch in outputs:
            found = self._held_out_metrics(batch, self.targets(labels[start : start + len(batch)]))
            totals = jax.tree.map(np.add, totals, found) if totals else found
            start += len(batch)
        return totals


def first_context(task: Task) -> dict[str, Any]:
    """Returns what a batch has beside its examples at the first step, for a check or a drawing."""
    context = {"step": 0, "progress": 0.0, "state": task.initial_state()}
    return jax.tree.map(jnp.asarray, context)
