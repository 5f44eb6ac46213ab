"""An objective on pictures: its targets, its loss, its scores and its predictions."""

import abc
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import flax.linen as nn
import jax
import numpy as np


class Augment(Protocol):
    """The config's augmentation. Each `view` draws other changes. `gently`, it shifts and flips."""

    def __call__(
        self, pixels: jax.Array, targets: jax.Array, view: int, *, gently: bool = False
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
    # "required"; "optional", where pictures without one are trained on too; or "tags", as `a;b`.
    labels: str = "required"
    whole_batch: bool = False  # Whether `loss` must see the batch at once, to compare pictures.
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
        """Sees each training picture's label, as text, before anything else. It sets `names`."""

    @abc.abstractmethod
    def targets(self, labels: list[str]) -> np.ndarray:
        """The labels as numbers, with a row for each."""

    def helper(self, model: nn.Module, size: tuple[int, int]) -> nn.Module | None:
        """Layers that only training needs, such as a decoder. They are no part of the MODEL."""
        return None

    def views(self, batch: dict[str, Any], augment: Augment) -> dict[str, Any]:
        """What `forward` gets of a batch, which has `pixels`, `targets` and a random key each."""
        pixels, targets = augment(batch["pixels"], batch["targets"], 0)
        return {"pixels": pixels, "targets": targets}

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        """The training pass, as arrays with a row for each picture. `model` has its weights.

        `batch` has the `views`, and the `helper` with its weights. Beside any `...pixels`, which
        go from 0 to 255, it has the normalised `...images`. Its `average` is the model with the
        moving average of its weights, or without `train.ema_decay` the model itself.
        """
        return model(batch["images"], train=True)

    @abc.abstractmethod
    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """A value for each picture, by name. All are logged. The mean of "loss" is minimised."""

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Of a whole held-out split, from the model's outputs. By default, the means of `loss`."""
        values = self.loss(jax.numpy.asarray(outputs), jax.numpy.asarray(targets))
        return {name: float(np.mean(value)) for name, value in values.items()}

    def details(
        self, outputs: np.ndarray, targets: np.ndarray, paths: Sequence[str], top_k: int
    ) -> dict[str, Any]:
        """What the `evaluate` command gives beside the scores."""
        return {}

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, jax.Array]:
        """For the report: normalised images by title. `outputs` are given if there is a helper."""
        return {"Training pictures, as augmented": batch["images"]}

    def finish(self, outputs: Any) -> Any:
        """From the model's outputs to what a user wants. Exports trace it, so use `jax.numpy`."""
        return outputs

    def predictions(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        """What `predict` gives for each picture."""
        rows = np.asarray(self.finish(outputs)).tolist()
        return [dict(zip(self.names, row, strict=True)) for row in rows]
