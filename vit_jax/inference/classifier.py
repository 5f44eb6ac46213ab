"""An image model with its weights, class names and preprocessing.

The class is public. The functions below it are for the rest of this package.
"""

import dataclasses
import functools
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax import own_code
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.inference import evaluation, zero_shot
from vit_jax.inference.familiarity import Familiarity
from vit_jax.inference.image_runner import (
    ImageRunner,
    Pixels,
    outputs_and_head_inputs,
    the_features,
    the_outputs,
)
from vit_jax.inference.inputs import FittedImages, as_batch
from vit_jax.inference.scoring import as_plain
from vit_jax.messages import InputError
from vit_jax.tasks import Classification, Task
from vit_jax.workdir.metadata import Metadata, Weights


@dataclasses.dataclass(frozen=True)
class Prediction:
    labels: list[str]  # Best first.
    probabilities: list[float]


@dataclasses.dataclass(frozen=True)
class FamiliarPrediction(Prediction):
    familiarity: float
    familiar: bool


class Classifier:
    """What `vit_jax.load` gives for an image model.

    `predict` and `embed` take one image, or a list or array of them. An image is a path, a Pillow
    image, or an array [rows, columns, channels] of integers from 0 to 255 or floats from 0 to 1.
    """

    def __init__(
        self, module: nn.Module, weights: Weights, metadata: Metadata, task: Task | None = None
    ) -> None:
        self._task = task or Classification(names=metadata.class_names)
        self.module, self.weights, self.metadata = module, weights, metadata
        self.class_names = metadata.class_names
        self.preprocessing = Preprocessing.from_json(metadata.preprocessing)
        self._familiarity: Familiarity | None = None
        self._precision, self._batch_size = "float32", 0
        self._sentences: Any = None  # A text tower.
        self._named = functools.lru_cache(maxsize=1)(self._with_names)

    @property
    def variables(self) -> dict[str, Any]:
        """For `module.apply(variables, preprocessing.normalize(pixels), train=False)`."""
        return unflatten_dict(self.weights, sep="/")

    def predict(
        self,
        images: Any,
        top_k: int = 5,
        *,
        labels: Sequence[str] | str | None = None,
        prompt: str = zero_shot.PROMPT,
    ) -> Any:
        """The `top_k` most probable classes, for one image or as a list for several.

        A model with a text tower chooses among any `labels`. With a task of the user's own, the
        attributes are what its `predictions` gives.
        """
        model = self if labels is None else with_names(self, labels, prompt)
        batch, single = as_batch(images)
        kind = FamiliarPrediction if model._familiarity else Prediction
        predictions = [
            kind(**found) if names_classes(found) else types.SimpleNamespace(**found)
            for found in predict_pixels(model, FittedImages(batch, self.preprocessing), top_k)
        ]
        return predictions[0] if single else predictions

    def embed(self, images: Any) -> np.ndarray:
        """The features that the head reads: [features] for one image, or [images, features]."""
        batch, single = as_batch(images)
        if not batch:
            raise InputError("embed needs at least one image.")
        features = self._runner.run(the_features, FittedImages(batch, self.preprocessing))
        return features[0] if single else features

    def evaluate(
        self,
        source: str | Path | None = None,
        split: str | None = None,
        *,
        top_k: int = 5,
        skip_unreadable: bool = False,
    ) -> dict[str, Any]:
        """Scores a split of a SOURCE. By default, the test or val split that training scored."""
        subject = evaluation.Subject(self._runner, self._task, self.metadata)
        return subject.evaluate(str(source or ""), split, top_k, skip_unreadable)

    def _with_names(self, labels: tuple[str, ...], prompt: str) -> "Classifier":
        module, weights, task = zero_shot.build(self._runner, self._sentences, labels, prompt)
        metadata = dataclasses.replace(self.metadata, class_names=task.names)
        named = Classifier(module, weights, metadata, task)
        named._precision, named._batch_size = self._precision, self._batch_size
        return named

    @functools.cached_property
    def _runner(self) -> ImageRunner:
        fast = self.metadata.config.get("runtime.fast_layers", True)
        return ImageRunner(
            self.module, self.weights, self.preprocessing, fast, self._precision, self._batch_size
        )


def runner_of(model: Classifier) -> ImageRunner:
    return model._runner


def logits_of(model: Classifier, pixels: Pixels) -> np.ndarray:
    return model._runner.run(the_outputs, pixels)


def task_of(model: Classifier) -> Task:
    return model._task


def familiarity_of(model: Classifier) -> Familiarity | None:
    return model._familiarity


def sentences_of(model: Classifier, purpose: str) -> Any:
    if model._sentences is None:
        raise InputError(
            f"{purpose} needs a model that also reads text, such as {zero_shot.SUGGESTED}. A run "
            "or an export that was made from one has only its picture tower."
        )
    return model._sentences


def with_names(model: Classifier, labels: Sequence[str] | str, prompt: str) -> Classifier:
    sentences_of(model, "Classifying by name")
    return model._named(zero_shot.checked_names(labels), prompt)


def predict_pixels(model: Classifier, pixels: Pixels, top_k: int) -> list[dict[str, Any]]:
    require_head(model)
    if top_k < 1:
        raise InputError(f"top_k={top_k} is not valid. It must be 1 or more.")
    if not len(pixels):
        return []
    if not model._familiarity:
        return predictions_from(model, logits_of(model, pixels), top_k)
    both = model._runner.run(outputs_and_head_inputs, pixels)
    outputs, features = np.split(both, [len(model.class_names)], axis=1)
    pairs = zip(
        predictions_from(model, outputs, top_k), model._familiarity.of(features), strict=True
    )
    return [found | familiar for found, familiar in pairs]


def predictions_from(model: Classifier, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
    with own_code.blamed():
        return as_plain(model._task.predictions(outputs, top_k))


def names_classes(prediction: dict[str, Any]) -> bool:
    return prediction.keys() - {"familiarity", "familiar"} == {"labels", "probabilities"}


def require_head(model: Classifier) -> None:
    if not model.class_names:
        raise InputError(
            "This model has no classification head, so it knows no classes. "
            + "Name some, with predict --labels=cat,dog. Or: " * (model._sentences is not None)
            + "Train one first: --config=linear_probe --config.init_from=MODEL "
            "--config.data.source=FOLDER"
        )
