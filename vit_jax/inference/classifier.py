"""An image model with its weights, class names and preprocessing.

The class is public. The functions below it are for the rest of this package.
"""

import dataclasses
import functools
import json
import types
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax import own_code
from vit_jax.config import stored_config
from vit_jax.data.images import sources
from vit_jax.data.images.examples import UNSPLIT, Examples
from vit_jax.data.images.preprocessing import Preprocessing
from vit_jax.data.images.splits import Split, read_splits
from vit_jax.inference.image_runner import ImageRunner, Pixels
from vit_jax.inference.inputs import FittedImages, as_batch
from vit_jax.inference.scoring import score
from vit_jax.messages import InputError
from vit_jax.tasks import Classification, Task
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

    def __init__(
        self, module: nn.Module, weights: Weights, metadata: Metadata, task: Task | None = None
    ) -> None:
        self._task = task or Classification(names=metadata.class_names)
        self.module, self.weights, self.metadata = module, weights, metadata
        self.class_names = metadata.class_names
        self.preprocessing = Preprocessing.from_json(metadata.preprocessing)

    @property
    def variables(self) -> dict[str, Any]:
        """For `module.apply(variables, preprocessing.normalize(pixels), train=False)`."""
        return unflatten_dict(self.weights, sep="/")

    def predict(self, images: Any, top_k: int = 5) -> Any:
        """The `top_k` most probable classes, for one image or as a list for several.

        With a task of the user's own, the attributes are what its `predictions` gives.
        """
        batch, single = as_batch(images)
        predictions = [
            Prediction(**found) if names_classes(found) else types.SimpleNamespace(**found)
            for found in predict_pixels(self, FittedImages(batch, self.preprocessing), top_k)
        ]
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
        if self._task.categorical:
            require_head(self)
        name, examples, texts = find_examples(self, str(source or ""), split)
        skip = skip_unreadable or (not source and self.metadata.config["data.skip_unreadable"])
        options: dict[str, Any] = {"skip_unreadable": skip, "skip_flag": "--skip-unreadable"}
        data = read_splits({name: examples}, self.preprocessing, **options)[name]
        if not source:
            self.metadata.require_same_data(name, data.fingerprint())
        return {"split": name} | assess(self, data, texts, top_k)

    @functools.cached_property
    def _runner(self) -> ImageRunner:
        fast = self.metadata.config.get("runtime.fast_layers", True)
        return ImageRunner(self.module, self.weights, self.preprocessing, fast)


def logits_of(model: Classifier, pixels: Pixels) -> np.ndarray:
    return model._runner.logits(pixels)


def task_of(model: Classifier) -> Task:
    return model._task


def predict_pixels(model: Classifier, pixels: Pixels, top_k: int) -> list[dict[str, Any]]:
    require_head(model)
    if top_k < 1:
        raise InputError(f"top_k={top_k} is not valid. It must be 1 or more.")
    return predictions_from(model, logits_of(model, pixels), top_k) if len(pixels) else []


def predictions_from(model: Classifier, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
    with own_code.blamed():
        return as_plain(model._task.predictions(outputs, top_k))


def names_classes(prediction: dict[str, Any]) -> bool:
    return prediction.keys() == {"labels", "probabilities"}


def as_plain(tree: Any) -> Any:
    """With lists and Python's numbers in place of arrays, as JSON takes them."""
    return json.loads(json.dumps(tree, default=lambda array: array.tolist()))


def assess(model: Classifier, data: Split, texts: list[str], top_k: int = 5) -> dict[str, Any]:
    """The task's scores and details. `texts` are the labels that the split's numbers stand for."""
    task, outputs = model._task, model._runner.logits(data, "Evaluating")
    with own_code.blamed():
        targets = np.asarray(task.targets([texts[label] for label in data.labels]))
        details = task.details(outputs, targets, data.examples.names, top_k)
    return score(task, outputs, targets) | as_plain(details)


def require_head(model: Classifier) -> None:
    if not model.class_names:
        raise InputError(
            "This model has no classification head, so it knows no classes. Train one first: "
            "--config=linear_probe --config.init_from=MODEL --config.data.source=FOLDER"
        )


def find_examples(
    model: Classifier, source: str | None, split: str | None
) -> tuple[str, Examples, list[str]]:
    """A split's name, its examples, and the texts that their labels index."""
    categorical = model._task.categorical
    if source:
        found = sources.open_source(source)
    elif model.metadata.config:
        config = stored_config(model.metadata.config_for(split))
        found = sources.experiment_splits(config.data, categorical, config.rules)
    else:
        raise InputError("This model was not trained here, so name the data with --data=SOURCE.")
    name = split or next((n for n in ("test", "val", UNSPLIT) if n in found.splits), "train")
    if name not in found.splits:
        raise InputError(f"There is no split {name!r}. Choose from {', '.join(found.splits)}.")
    texts, what = (
        model.class_names if categorical else found.class_names,
        f"The data ({source or name})",
    )
    return name, sources.relabel(found.splits[name], found.class_names, texts, what), texts
