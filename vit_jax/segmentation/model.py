"""What `vit_jax.load` gives for a segmenter: an image model whose predictions are masks."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.data.bands import AnyImage
from vit_jax.data.image_split import ImageSplit
from vit_jax.inference import zero_shot
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.inputs import as_batch, whole
from vit_jax.messages import InputError, UnreadableImage
from vit_jax.segmentation.assessing import assess
from vit_jax.segmentation.drawing import class_colours
from vit_jax.segmentation.masks_of_images import MaskPrediction, segment, tile_size
from vit_jax.segmentation.task import Segmentation


@dataclasses.dataclass(eq=False, repr=False)
class SegmentationModel(Classifier):
    """A segmenter, as `vit_jax.load` returns it. A segmenter is an image model that gives masks."""

    task: Segmentation
    large: str = ""  # The flag `--large`: "whole", "tiles", or "" if the user has not said.

    @property
    def class_colours(self) -> list[list[int]]:
        """Each class's red, green and blue, as every command draws it."""
        return class_colours(self.task).tolist()

    def predict(
        self,
        images: Any,
        top_k: int = 5,
        *,
        labels: Sequence[str] | str | None = None,
        prompt: str = zero_shot.PROMPT,
    ) -> Any:
        """Returns a prediction for one image, or a list for several.

        A prediction has a `mask` of class indices at the image's own size, the `labels` that occur
        in the mask, and their `fractions` of the pixels.
        """
        if labels is not None:
            self.require_text_tower("Classifying by name")
        batch, is_single = as_batch(images)
        masks = segment(self, map(self.prepare, batch))
        predictions = [MaskPrediction.of(mask, self.class_names) for mask in masks]
        return predictions[0] if is_single else predictions

    def prepare(self, image: Any) -> Any:
        decoded = whole(image, self.preprocessing)
        is_path = isinstance(image, str | os.PathLike)
        self.require_known_scale(decoded, image if is_path else "this image")
        return decoded

    def require_known_scale(self, image: AnyImage, name: object) -> None:
        """Refuses a large image of which it is not known whether to resize it or to tile it."""
        try:
            tile_size(self.task, image, self.large)
        except UnreadableImage as error:
            raise InputError(f"Cannot segment {name}: {error}.") from error

    def predict_prepared(self, images: Sequence[Any], top_k: int = 5) -> list[dict[str, Any]]:
        """Returns what `predict --json` prints for each image, with the `mask` as an array."""
        return [vars(MaskPrediction.of(mask, self.class_names)) for mask in segment(self, images)]

    def evidence(self, prepared: np.ndarray, outputs: Any = None) -> np.ndarray:
        raise InputError(
            "Evidence is only for classifiers, and this model is a segmenter. Use its mask."
        )

    def assess(self, split: ImageSplit, top_k: int) -> tuple[dict[str, Any], Any, Any]:
        return assess(self, split), None, None
