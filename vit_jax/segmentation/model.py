"""What `vit_jax.load` gives for a segmenter: an image model whose predictions are masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.data.image_split import ImageSplit
from vit_jax.inference import zero_shot
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.inputs import as_batch, whole
from vit_jax.messages import InputError
from vit_jax.segmentation.masks_of_images import MaskPrediction, assess, segment


class SegmentationModel(Classifier):
    def predict(
        self,
        images: Any,
        top_k: int = 5,
        *,
        labels: Sequence[str] | str | None = None,
        prompt: str = zero_shot.PROMPT,
    ) -> Any:
        """Returns a `mask` at the image's own size, for one image or as a list for several."""
        if labels is not None:
            self.require_text_tower("Classifying by name")
        batch, is_single = as_batch(images)
        masks = segment(self, map(self.prepare, batch))
        predictions = [MaskPrediction.of(mask, self.class_names) for mask in masks]
        return predictions[0] if is_single else predictions

    def prepare(self, image: Any) -> Any:
        return whole(image, self.preprocessing)

    def predict_prepared(self, images: Sequence[Any], top_k: int = 5) -> list[dict[str, Any]]:
        """Returns what `predict --json` prints for each image, with the `mask` as an array."""
        return [vars(MaskPrediction.of(mask, self.class_names)) for mask in segment(self, images)]

    def evidence(self, prepared: np.ndarray, outputs: Any = None) -> np.ndarray:
        raise InputError("A segmenter has no evidence beyond its mask.")

    def assess(self, split: ImageSplit, top_k: int) -> tuple[dict[str, Any], Any, Any]:
        return assess(self, split), None, None
