"""An objective on pictures: its targets, its loss, its scores and its predictions."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


class Task(abc.ABC):
    """Write `study`, `targets` and `loss`. The rest has defaults.

    An annotated attribute with a default, such as `margin: float = 1.0`, becomes the config key
    `loss.margin`. Those, and whatever `study` sets, are stored with the model.
    """

    names: list[str]  # What each of the model's outputs stands for. `study` sets it.
    main_score: str = "loss"  # The one of `scores` by which runs are compared,
    maximize: bool = False  # and whether more of it is better.
    categorical: bool = False  # Whether the labels are classes, which splits keep in proportion.
    whole_batch: bool = (
        False  # Whether `loss` must see the batch at once, as a contrastive one does.
    )
    finished: str = "outputs"  # What `finish` gives. It names the output of an ONNX file.

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    @abc.abstractmethod
    def study(self, labels: list[str]) -> None:
        """Sees each training picture's label, as text, before anything else. It sets `names`."""

    @abc.abstractmethod
    def targets(self, labels: list[str]) -> np.ndarray:
        """The labels as numbers, with a row for each."""

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        """The training pass, as arrays with a row for each picture. `model` has its weights.

        `batch` has the augmented `pixels`, from 0 to 255, and the normalised `images`.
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

    def finish(self, outputs: Any) -> Any:
        """From the model's outputs to what a user wants. Exports trace it, so use `jax.numpy`."""
        return outputs

    def predictions(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        """What `predict` gives for each picture."""
        rows = np.asarray(self.finish(outputs)).tolist()
        return [dict(zip(self.names, row, strict=True)) for row in rows]
