"""All that the training loop knows about what it trains."""

import abc
from typing import Any

import jax
import numpy as np
from clu import metrics

from vit_jax.runtime.placement import Placement
from vit_jax.workdir.metadata import Metadata

# Arrays with a row for each example. The loop adds "place", the row's number in the whole batch,
# and "real", which is False for the copies that pad a batch to fit the devices.
Batch = dict[str, Any]
Variables = dict[str, Any]  # Nested, as Flax takes them.
Metrics = dict[str, metrics.Average]  # Sums and counts. The mean of "loss" is what is minimised.


class Task(abc.ABC):
    metadata: Metadata
    description: str  # Of the data, for people.
    steps_per_epoch: int
    largest_batch: int
    cpu_micro_batch: int
    unit = "images"
    streamed = False  # Whether `read` is slow enough to need threads.
    paired = False  # Whether neighbours in a batch must be on one device.
    loading_seconds = 0.0  # Spent on the training examples before the first step.

    # Arrays reach compiled code as arguments. As constants they would be compiled into it.
    init_inputs: Any = None  # For `init`: sample pictures, or pretrained weights.
    loss_inputs: Any = None  # For `loss`: a teacher's weights.

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any) -> Variables: ...

    def trains(self, name: str) -> bool:
        """Whether the optimiser changes the variable with this path."""
        return name.startswith("params/")

    def rate_scale(self, name: str) -> float:
        """This parameter's learning rate, as a multiple of the config's."""
        return 1.0

    def prepare(self, placement: Placement) -> None:  # noqa: B027
        """Work that needs the devices, done once before the first step."""

    @abc.abstractmethod
    def rows(self, step: int) -> np.ndarray:
        """Which training examples make up this step's batch."""

    @abc.abstractmethod
    def read(self, rows: np.ndarray, step: int) -> Batch: ...

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        return batch

    @abc.abstractmethod
    def loss(
        self, variables: Variables, inputs: Any, batch: Batch, key: jax.Array
    ) -> tuple[Metrics, Variables]:
        """The batch's metrics, and the collections that the forward pass updated."""

    @abc.abstractmethod
    def evaluate(self, variables: Variables, *, last: bool) -> dict[str, float]:
        """Scores named SPLIT_SCORE, and SPLIT_examples. `last` is True at the run's end."""


def in_precision(tree: Any, precision: str) -> Any:
    """Flax layers compute in the type of their inputs and weights, so one cast sets all of them.

    Norms and the softmax still work in float32, and the gradient comes back through the cast.
    """
    return jax.tree.map(lambda x: x.astype(precision), tree)
