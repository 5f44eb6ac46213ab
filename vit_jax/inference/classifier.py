"""An image model with its weights, class names, preprocessing and task."""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vit_jax import own_code
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.datasets.seen import Seen
from vit_jax.inference import activations, evaluation, zero_shot
from vit_jax.inference.activations import Replacement
from vit_jax.inference.evaluation import as_plain
from vit_jax.inference.evidence import evidence_in
from vit_jax.inference.familiarity import Familiarity
from vit_jax.inference.image_runner import (
    ImageRunner,
    Pixels,
    inference_runtime,
    pick_features,
    pick_outputs,
    pick_outputs_and_summary,
)
from vit_jax.inference.inputs import FittedImages, as_batch, fitted
from vit_jax.inference.weights import HasWeights, are_same
from vit_jax.messages import InputError
from vit_jax.models import lora
from vit_jax.models.backbone import Backbone
from vit_jax.models.wrapped import backbone_of
from vit_jax.tasks import Task
from vit_jax.workdir.metadata import Metadata, Weights
from vit_jax.workdir.modules import spec_of


@dataclasses.dataclass(frozen=True)
class Prediction:
    labels: list[str]  # Best first.
    probabilities: list[float]


@dataclasses.dataclass(frozen=True)
class FamiliarPrediction(Prediction):
    familiarity: float
    familiar: bool


@dataclasses.dataclass(eq=False, repr=False)
class Classifier(HasWeights):
    """An image model, as `vit_jax.load` returns it.

    A method's `images` is one image, or a list or array of them. An image is a path, a Pillow
    image, or an array `[rows, columns]` or `[rows, columns, channels]`. An array has 1, 3 or 4
    channels, and holds integers from 0 to 255 or floats from 0 to 1. Other values, and arrays with
    the channels first, are refused.

    A model with a `bit_depth` reads a `uint16` array at that depth. A model that was trained on
    other channels than RGB takes values like those that it was trained on.
    """

    module: nn.Module  # The Flax module.
    weights: Weights = dataclasses.field()  # No default. `HasWeights` keeps it.
    metadata: Metadata  # The content of `metadata.json`, as attributes.
    task: Task
    folder: Path | None = None  # The workdir or the export, unless the model was imported.
    familiarity: Familiarity | None = None
    out_of_fold: evaluation.OutOfFold | None = None  # Only a cross-validated probe has these.
    text_tower: Any = None  # Only CLIP and SigLIP have one.
    precision: str = "float32"
    batch_size: int = 0  # How many examples run at once, as given to `load`. 0: automatic.
    code: Sequence[str | Path] = ()  # The user's files that may be run.

    def __post_init__(self) -> None:
        # How images are resized and normalised for this model.
        self.preprocessing = Preprocessing.from_json(self.metadata.preprocessing)
        self._with_labels = functools.lru_cache(maxsize=1)(self._zero_shot)
        self._loaded = self.module, dict(self.weights)
        self._runner: ImageRunner | None = None

    @property
    def class_names(self) -> list[str]:
        """The name of each output. Assign a list to rename them."""
        return self.metadata.class_names

    @class_names.setter
    def class_names(self, names: Sequence[str]) -> None:
        names = [str(name) for name in names]
        if not len(names) == len(set(names)) == len(self.class_names):
            raise InputError(
                f"The model has {len(self.class_names):,} outputs, so it needs that many distinct "
                "class_names. For another number, load it with num_classes=."
            )
        self.metadata = dataclasses.replace(self.metadata, class_names=names)
        self.task = copy.copy(self.task)
        self.task.names = names

    @property
    def is_segmenter(self) -> bool:
        """Whether the model predicts a mask, and not a class for the whole image."""
        return self.task.labels == "masks"

    @property
    def is_edited(self) -> bool:
        """Whether the model may compute anything other than it did when it was loaded."""
        return activations.is_intercepted() or not self._has(*self._loaded)

    def _has(self, module: nn.Module, weights: Weights) -> bool:
        return module is self.module and are_same(weights, self.weights)

    @property
    def runner(self) -> ImageRunner:
        """Returns the runner, which keeps its compiled code until the module or weights change."""
        is_plain = not activations.is_intercepted()
        if is_plain and self._runner and self._has(self._runner.module, self._runner.weights):
            return self._runner
        for array in self.weights.values():
            if isinstance(array, np.ndarray):
                array.flags.writeable = False  # The devices would not see an edit in place.
        runtime = inference_runtime(self.metadata.as_config(), self.batch_size)
        if not is_plain:  # A kernel would hide the layers that it stands for.
            runtime = dataclasses.replace(
                runtime, fast_layers=False, skip_unread=False, remat=False
            )
        runner = ImageRunner(
            self.module, dict(self.weights), self.preprocessing, runtime, self.precision
        )
        if is_plain:
            self._runner = runner
        return runner

    @functools.cached_property
    def backbone(self) -> Backbone:
        return Backbone.of(self.module, self.preprocessing.size, self.preprocessing.shape[2])

    @functools.cached_property
    def seen(self) -> Seen:
        """The images that the model was trained on. An imported model's are not known."""
        return Seen.of_model(self.folder, self.metadata, self.task)

    def predict(
        self,
        images: Any,
        top_k: int = 5,
        *,
        labels: Sequence[str] | str | None = None,
        prompt: str = zero_shot.PROMPT,
    ) -> Any:
        """Returns the `top_k` most probable classes, for one image or as a list for several.

        A prediction has `labels` and `probabilities`, best first. If the run began from a
        pretrained model, a prediction also has `familiarity` and `familiar`. With a task of your
        own, its attributes are what the task's `predictions` returns.

        A model that reads text, such as CLIP or SigLIP, chooses among any `labels`, each of which
        is put into the `prompt`.
        """
        model = self if labels is None else self.with_labels(labels, prompt)
        batch, single = as_batch(images)
        kind = FamiliarPrediction if model.familiarity else Prediction
        predictions = [
            kind(**each) if names_classes(each) else types.SimpleNamespace(**each)
            for each in model.predict_pixels(FittedImages(batch, self.preprocessing), top_k)
        ]
        return predictions[0] if single else predictions

    def embed(self, images: Any) -> np.ndarray:
        """Returns the features that the head reads, as `[features]` or `[images, features]`."""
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
        """Scores a split of a source, and returns what `evaluate --json` prints.

        By default, the split is the test or val split that training scored. Images that the model
        was trained on are left out, as are their copies and other images of their subjects.

        `table` takes the keys for reading a table, such as `label_column`. It also takes
        `same_subjects`, "yes" or "no", which says whether an id means the same subject as in the
        training data.
        """
        source = "" if source is None else source
        return evaluation.evaluate(self, source, split, top_k, skip_unreadable, table)

    def activations(
        self,
        images: Any,
        names: str | Sequence[str] | None = None,
        *,
        replace: Mapping[str, Replacement] | None = None,
    ) -> dict[str, np.ndarray]:
        """Returns the outputs of the named layers, or of all, as `[images, ...]` in float32.

        The images run as one batch. `replace` maps an activation's name to a number, an array or a
        function in `jax.numpy`, which takes the activation's place.
        """
        batch, _ = as_batch(images)
        if not batch:
            raise InputError("activations needs at least one image.")
        wanted = [names] if isinstance(names, str) else names
        self._require_replaceable(replace or {})
        activations.require_known(wanted or (), self._activation_shapes)

        def run(variables: Any, pixels: Any) -> list[jax.Array]:
            images = self.preprocessing.normalize(pixels)
            found = activations.of(self.module, variables, images, replace or {})
            return [found[name] for name in wanted or self._activation_shapes]

        pixels = FittedImages(batch, self.preprocessing)[np.arange(len(batch))]
        found = map(np.array, jax.jit(run)(self.variables, pixels))
        return dict(zip(wanted or self._activation_shapes, found, strict=True))

    def replacing(
        self, replacements: Mapping[str, Replacement]
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which these activations are replaced, alike for every image."""
        self._require_replaceable(replacements)
        return activations.replacing(replacements)

    def without_heads(
        self, heads: Mapping[str, Sequence[int]]
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which these heads give zeros, as in `{"block_0/attn": [1, 3]}`."""
        shapes = self._activation_shapes
        layers = [name.removesuffix("/heads") for name in shapes if name.endswith("/heads")]
        activations.require_known(heads, layers)
        replacements = {}
        for name, off in heads.items():
            count = shapes[f"{name}/heads"][-2]
            if not set(np.ravel(off).tolist()) <= set(range(count)):
                raise InputError(f"{name} has the heads 0 to {count - 1}, and not {off}.")
            kept = ~np.isin(np.arange(count), off).reshape(1, 1, count, 1)
            replacements[f"{name}/heads"] = functools.partial(jax.numpy.multiply, kept)
        return self.replacing(replacements)

    def _require_replaceable(self, names: Mapping[str, Any]) -> None:
        shapes = self._activation_shapes
        if weights := [n for n in names if n in shapes and n.endswith("/attention")]:
            raise InputError(f"{weights[0]} can only be read. Replace the heads' outputs instead.")
        activations.require_known(names, shapes)

    @functools.cached_property
    def _activation_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}

        def run(variables: Any, images: jax.Array) -> None:
            found = activations.of(self.module, variables, images, {})
            shapes.update({name: x.shape for name, x in found.items()})

        jax.eval_shape(run, self.variables, np.zeros((1, *self.preprocessing.shape), np.float32))
        return shapes

    def merged(self) -> "Classifier":
        """Returns the same model, with any LoRA updates added to the matrices that they adapt."""
        module: Any = self.module
        vit = backbone_of(module)
        if not getattr(vit, "lora_rank", 0):
            return self
        plain = vit.clone(lora_rank=0)
        module = plain if vit is module else module.clone(backbone=plain)
        metadata = dataclasses.replace(self.metadata, model=spec_of(module))
        weights = lora.merged(self.weights)
        return dataclasses.replace(self, module=module, weights=weights, metadata=metadata)

    def outputs(self, pixels: Pixels, title: str | None = None) -> np.ndarray:
        """Returns the raw outputs, such as logits, for pixels that have the model's size."""
        return self.runner.run(pick_outputs, pixels, title)

    def prepare(self, image: Any) -> Any:
        """Decodes one image, which may be a file's bytes, for `predict_prepared` and `evidence`.

        A server can thus predict in two steps. This step uses no device, so any thread may call it.
        """
        return fitted(image, self.preprocessing)

    def predict_prepared(self, images: Sequence[Any], top_k: int = 5) -> list[dict[str, Any]]:
        """Returns a dict for each image from `prepare`, as `predict --json` prints it."""
        return self.predict_pixels(np.array(images), top_k)

    def evidence(self, prepared: np.ndarray, outputs: Any = None) -> np.ndarray:
        """Returns each patch's contribution to each class's score, as `[classes, rows, columns]`.

        `prepared` is an image from `prepare`. `outputs` is a function to call in place of the
        method `outputs`.
        """
        self.require_head()
        return evidence_in(self, prepared, outputs).maps

    def assess(self, split: ImageSplit, top_k: int) -> tuple[dict[str, Any], Any, Any]:
        """Returns a split's scores and details, then its outputs and targets, or two Nones."""
        return evaluation.scores_and_details(self, split, top_k)

    def predict_pixels(self, pixels: Pixels, top_k: int) -> list[dict[str, Any]]:
        self.require_head()
        if top_k < 1:
            raise InputError(f"top_k={top_k} is not valid. It must be 1 or more.")
        if not len(pixels):
            return []
        if not self.familiarity:
            return self.predictions_from(self.outputs(pixels), top_k)
        both = self.runner.run(pick_outputs_and_summary, pixels)
        outputs, features = np.split(both, [len(self.class_names)], axis=1)
        predictions = self.predictions_from(outputs, top_k)
        pairs = zip(predictions, self.familiarity.of(features), strict=True)
        return [found | familiar for found, familiar in pairs]

    def predictions_from(self, outputs: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        with own_code.blamed():
            return as_plain(self.task.predictions(outputs, top_k))

    def with_labels(self, labels: Sequence[str] | str, prompt: str) -> "Classifier":
        """Returns a zero-shot classifier that chooses among these labels."""
        self.require_text_tower("Classifying by name")
        return self._with_labels(zero_shot.checked_names(labels), prompt, self.runner)

    def _zero_shot(self, labels: tuple[str, ...], prompt: str, runner: ImageRunner) -> "Classifier":
        module, weights, task = zero_shot.build(runner, self.text_tower, labels, prompt)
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
            by_name = "Name the classes, with predict --labels=cat,dog. " if self.text_tower else ""
            raise InputError(
                f"This model has no classification head, so it knows no classes. {by_name}To train "
                "a head, run: --config=classify --config.init_from=MODEL "
                "--config.data.source=FOLDER"
            )


def names_classes(prediction: dict[str, Any]) -> bool:
    """Says whether a prediction is a classifier's, and not that of a task with other fields."""
    fields = prediction.keys() - {"familiarity", "familiar", "sorted_into"}
    return fields == {"labels", "probabilities"}
