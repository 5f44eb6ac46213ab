"""An image model with its weights, class names, preprocessing and task."""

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
from vit_jax.config.builders import inference_runtime
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.inference import evaluation, segmenting, zero_shot
from vit_jax.inference.familiarity import Familiarity
from vit_jax.inference.image_runner import (
    ImageRunner,
    Pixels,
    pick_features,
    pick_outputs,
    pick_outputs_and_head_inputs,
)
from vit_jax.inference.inputs import FittedImages, as_batch, whole
from vit_jax.messages import InputError
from vit_jax.models.backbone import Backbone
from vit_jax.tasks import Task
from vit_jax.tasks.task import as_plain
from vit_jax.workdir.metadata import Metadata, Weights
from vit_jax.workdir.seen import Seen


@dataclasses.dataclass(frozen=True)
class Prediction:
    labels: list[str]  # Best first.
    probabilities: list[float]


@dataclasses.dataclass(frozen=True)
class FamiliarPrediction(Prediction):
    familiarity: float
    familiar: bool


@dataclasses.dataclass(eq=False, repr=False)
class Classifier:
    """What `vit_jax.load` gives for an image model. `docs/python.md` lists its public names.

    `predict` and `embed` take one image, or a list or array of them. An image is a path, a Pillow
    image, or an array [rows, columns, channels] of integers from 0 to 255 or floats from 0 to 1.
    A model that was trained on other channels than RGB takes values like those it was trained on.
    """

    module: nn.Module
    weights: Weights
    metadata: Metadata
    task: Task
    folder: Path | None = None  # The workdir or the export, unless the model was imported.
    familiarity: Familiarity | None = None
    out_of_fold: evaluation.OutOfFold | None = None  # Of a probe that was cross-validated.
    text_tower: Any = None  # Of CLIP or SigLIP.
    precision: str = "float32"
    batch_size: int = 0
    code: Sequence[str | Path] = ()  # The user's files that may be run.

    def __post_init__(self) -> None:
        self.class_names = self.metadata.class_names
        self.preprocessing = Preprocessing.from_json(self.metadata.preprocessing)
        self._with_labels = functools.lru_cache(maxsize=1)(self._zero_shot)

    @property
    def variables(self) -> dict[str, Any]:
        """The weights as Flax takes them, for `module.apply(variables, images, train=False)`."""
        return unflatten_dict(self.weights, sep="/")

    @property
    def is_segmenter(self) -> bool:
        return self.task.labels == "masks"

    @functools.cached_property
    def runner(self) -> ImageRunner:
        runtime = inference_runtime(self.metadata.as_config(), self.batch_size)
        return ImageRunner(self.module, self.weights, self.preprocessing, runtime, self.precision)

    @functools.cached_property
    def backbone(self) -> Backbone:
        return Backbone.of(self.module, self.preprocessing.size, self.preprocessing.shape[2])

    @functools.cached_property
    def seen(self) -> Seen:
        """What it was trained on here. An imported model's training images are not known."""
        return (self.folder and Seen.read(self.folder)) or evaluation.recovered_seen(self)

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
        attributes are what its `predictions` gives. A segmenter gives a `mask`.
        """
        model = self if labels is None else self.with_labels(labels, prompt)
        batch, single = as_batch(images)
        if self.is_segmenter:
            masks = segmenting.segment(self, (whole(x, self.preprocessing) for x in batch))
            found = [segmenting.MaskPrediction.of(mask, self.class_names) for mask in masks]
            return found[0] if single else found
        kind = FamiliarPrediction if model.familiarity else Prediction
        predictions = [
            kind(**each) if names_classes(each) else types.SimpleNamespace(**each)
            for each in model.predict_pixels(FittedImages(batch, self.preprocessing), top_k)
        ]
        return predictions[0] if single else predictions

    def embed(self, images: Any) -> np.ndarray:
        """The features that the head reads: [features] for one image, or [images, features]."""
        batch, single = as_batch(images)
        if not batch:
            raise InputError("embed needs at least one image.")
        features = self.runner.run(pick_features, FittedImages(batch, self.preprocessing))
        return features[0] if single else features

    def evaluate(
        self,
        source: Any = None,
        split: str | None = None,
        *,
        top_k: int = 5,
        skip_unreadable: bool = False,
        **table: str,
    ) -> dict[str, Any]:
        """Scores a split of a SOURCE. By default, the test or val split that training scored.

        Images that the model was trained on are left out. `table` are keys such as `label_column`.
        """
        source = "" if source is None else source
        return evaluation.evaluate(self, source, split, top_k, skip_unreadable, table)

    def outputs(self, pixels: Pixels) -> np.ndarray:
        """The raw outputs, such as logits, for pixels that already have the model's size."""
        return self.runner.run(pick_outputs, pixels)

    def predict_pixels(self, pixels: Pixels, top_k: int) -> list[dict[str, Any]]:
        self.require_head()
        if top_k < 1:
            raise InputError(f"top_k={top_k} is not valid. It must be 1 or more.")
        if not len(pixels):
            return []
        if not self.familiarity:
            return self.predictions_from(self.outputs(pixels), top_k)
        both = self.runner.run(pick_outputs_and_head_inputs, pixels)
        outputs, features = np.split(both, [len(self.class_names)], axis=1)
        pairs = zip(
            self.predictions_from(outputs, top_k), self.familiarity.of(features), strict=True
        )
        return [found | familiar for found, familiar in pairs]

    def predictions_from(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        with own_code.blamed():
            return as_plain(self.task.predictions(outputs, top_k))

    def with_labels(self, labels: Sequence[str] | str, prompt: str) -> "Classifier":
        """A zero-shot classifier that chooses among these labels."""
        self.require_text_tower("Classifying by name")
        return self._with_labels(zero_shot.checked_names(labels), prompt)

    def _zero_shot(self, labels: tuple[str, ...], prompt: str) -> "Classifier":
        module, weights, task = zero_shot.build(self.runner, self.text_tower, labels, prompt)
        metadata = dataclasses.replace(self.metadata, class_names=task.names)
        return dataclasses.replace(
            self, module=module, weights=weights, metadata=metadata, task=task
        )

    def require_text_tower(self, purpose: str) -> Any:
        if self.text_tower is None:
            raise InputError(
                f"{purpose} needs a model that also reads text, such as {zero_shot.SUGGESTED}. A "
                "run or an export that was made from one has only its image tower."
            )
        return self.text_tower

    def require_head(self) -> None:
        if not self.class_names:
            by_name = "Name some, with predict --labels=cat,dog. Or: " if self.text_tower else ""
            raise InputError(
                f"This model has no classification head, so it knows no classes. {by_name}Train "
                "one first: --config=linear_probe "
                "--config.init_from=MODEL --config.data.source=FOLDER"
            )


def names_classes(prediction: dict[str, Any]) -> bool:
    return prediction.keys() - {"familiarity", "familiar"} == {"labels", "probabilities"}
