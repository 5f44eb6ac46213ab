"""An image model with its weights, class names and preprocessing.

The class is public. The functions below it are for the rest of this package.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax import evaluation
from vit_jax.config import resolve
from vit_jax.data import sources
from vit_jax.data.examples import UNSPLIT, Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.splits import read_splits
from vit_jax.inference.image_runner import ImageRunner, Pixels
from vit_jax.inference.inputs import FittedImages, as_batch
from vit_jax.messages import InputError
from vit_jax.workdir.metadata import Metadata, Weights


@dataclasses.dataclass(frozen=True)
class Prediction:
    labels: list[str]  # Best first.
    probabilities: list[float]


class Classifier:
    """What `vit_jax.load` gives for an image model.

    `predict` and `embed` take one image, or a list or array of them. An image is a path, a Pillow
    image, or an array [rows, columns, channels] of integers from 0 to 255 or floats from 0 to 1.
    """

    def __init__(self, module: nn.Module, weights: Weights, metadata: Metadata) -> None:
        self.module, self.weights, self.metadata = module, weights, metadata
        self.class_names = metadata.class_names
        self.preprocessing = Preprocessing.from_json(metadata.preprocessing)

    @property
    def variables(self) -> dict[str, Any]:
        """For `module.apply(variables, preprocessing.normalize(pixels), train=False)`."""
        return unflatten_dict(self.weights, sep="/")

    def predict(self, images: Any, top_k: int = 5) -> Prediction | list[Prediction]:
        """The `top_k` most probable classes, for one image or as a list for several."""
        batch, single = as_batch(images)
        predictions = predict_pixels(self, FittedImages(batch, self.preprocessing), top_k)
        return predictions[0] if single else predictions

    def embed(self, images: Any) -> np.ndarray:
        """The features that the head reads: [features] for one image, or [images, features]."""
        batch, single = as_batch(images)
        if not batch:
            raise InputError("embed needs at least one image.")
        features = self._runner.features(FittedImages(batch, self.preprocessing))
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
        require_head(self)
        name, examples = find_examples(self, str(source or ""), split)
        skip = skip_unreadable or (not source and self.metadata.config["data.skip_unreadable"])
        options: dict[str, Any] = {"skip_unreadable": skip, "skip_flag": "--skip-unreadable"}
        data = read_splits({name: examples}, self.preprocessing, **options)[name]
        if not source:
            self.metadata.require_same_data(name, data.fingerprint())
        logits = self._runner.logits(data, f"Evaluating {name}")
        names = data.examples.names
        scores = evaluation.full_report(logits, data.labels, self.class_names, names, top_k)
        return {"split": name} | scores

    @functools.cached_property
    def _runner(self) -> ImageRunner:
        return ImageRunner(self.module, self.weights, self.preprocessing)


def logits_of(model: Classifier, pixels: Pixels) -> np.ndarray:
    return model._runner.logits(pixels)


def predict_pixels(model: Classifier, pixels: Pixels, top_k: int) -> list[Prediction]:
    require_head(model)
    if top_k < 1:
        raise InputError(f"top_k={top_k} is not valid. It must be 1 or more.")
    predictions = []
    for row in evaluation.softmax(logits_of(model, pixels)) if len(pixels) else ():
        best = np.argsort(-row, kind="stable")[:top_k]
        predictions.append(Prediction([model.class_names[c] for c in best], row[best].tolist()))
    return predictions


def require_head(model: Classifier) -> None:
    if not model.class_names:
        raise InputError(
            "This model has no classification head, so it knows no classes. Train one first: "
            "--config=linear_probe --config.init_from=MODEL --config.data.source=FOLDER"
        )


def find_examples(model: Classifier, source: str | None, split: str | None) -> tuple[str, Examples]:
    """A split's name and its examples, labelled by the model's class names."""
    if source:
        found = sources.open_source(source)
    elif model.metadata.config:
        found = sources.experiment_splits(resolve(model.metadata.config_for(split)).data)
    else:
        raise InputError("This model was not trained here, so name the data with --data=SOURCE.")
    name = split or next((n for n in ("test", "val", UNSPLIT) if n in found.splits), "train")
    if name not in found.splits:
        raise InputError(f"There is no split {name!r}. Choose from {', '.join(found.splits)}.")
    what = f"The data ({source or name})"
    return name, sources.relabel(found.splits[name], found.class_names, model.class_names, what)
