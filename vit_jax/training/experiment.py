"""An experiment: the data, the model and the objective that a config describes, as plain values.

A feature either builds an `Experiment` of its own, or returns a changed copy of one.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from vit_jax.data.loader import Batch, Loader
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.placement import Placement
from vit_jax.tasks.task import Task
from vit_jax.training.callbacks import MakeCallback
from vit_jax.training.dataset import Dataset
from vit_jax.training.state import Variables

# From variables, a split and a title for the progress bar to the model's outputs, in batches.
Predictor = Callable[[Variables, Any, str], Iterable[Any]]


@dataclasses.dataclass(frozen=True)
class Permissions:
    """The flags `--code` and `--allow-changed-code`."""

    files: tuple[str | Path, ...] = ()  # The user's files that a stored model may run.
    allow_changed_code: bool = False

    @classmethod
    def of(cls, code: str | Path | Iterable[str | Path] | None, allow_changed_code: bool) -> Self:
        files = (code,) if isinstance(code, str | Path) else tuple(code or ())
        return cls(files, allow_changed_code)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What the caller gives a builder beside the config."""

    module: nn.Module | None  # A module to train in place of the config's model.
    data: Any  # Examples to train on in place of the config's source.
    permissions: Permissions  # For any stored model that the run builds on.
    workdir: Path | None  # A run that has begun there keeps the splits that it began with.
    dry_run: bool  # A dry run computes nothing that takes long.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """A module with its first weights. The methods suit an image model that is trained whole."""

    module: nn.Module
    init: Callable[[jax.Array, Any], Variables]  # From a key and `init_inputs` to first weights.
    init_inputs: Any = None  # An argument of `init`, since constants would be compiled in.
    cpu_micro_batch: int  # How many examples' activations fit in a core's cache.
    # Each parameter's multiple of the learning rate, if it is not 1. A multiple of 0 freezes it.
    learning_rate_scales: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def trained_part(self) -> nn.Module:
        """The module that the step runs."""
        return self.module

    def predictor(self, experiment: "Experiment", placement: Placement) -> Predictor:
        normalize = experiment.data.preprocessing.normalize

        def outputs(variables: Variables, pixels: jax.Array) -> Any:
            return self.module.apply(variables, normalize(pixels), train=False)

        forward = Forward(outputs, placement)
        return lambda variables, split, title: forward.batches(
            variables, split.pixels, len(split), streamed=split.streamed, title=title
        )

    def scores(self, experiment: Any, variables: Variables, *, last: bool) -> dict[str, float]:
        """Returns the task's scores on the held-out splits. `last` is True at the run's end."""
        return experiment.score(variables, experiment.data.splits, last=last)

    def flops_before_training(self) -> float:
        return 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    config: ConfigDict
    permissions: Permissions
    task: Task  # The task that is scored, and stored with the model.
    data: Dataset
    model: Model
    loader: Loader
    objective: Task  # The task whose loss the step minimises, which is usually `task` itself.
    augment: Callable[[jax.Array, Batch], Batch] | None = None  # See `StepOptions` for these three.
    helper: nn.Module | None = None
    constants: Any = None
    # Hashes of the stored models that the run builds on. A resumed run must have the same ones.
    fingerprints: dict[str, str] = dataclasses.field(default_factory=dict)
    callbacks: tuple[MakeCallback, ...] = ()

    def with_callback(self, callback: MakeCallback) -> "Experiment":
        return dataclasses.replace(self, callbacks=(*self.callbacks, callback))


class Solved(abc.ABC):
    """What a builder gives in place of an `Experiment` if a formula fits the model."""

    @abc.abstractmethod
    def fit(self, request: Any) -> dict[str, Any]:
        """Writes the workdir, and returns the results."""

    @abc.abstractmethod
    def require_same_run(self, workdir: Path) -> None: ...

    @abc.abstractmethod
    def with_seed(self, seed: int) -> Any: ...
