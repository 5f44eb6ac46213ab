"""The judge: the model by whose features `label` and `audit` compare images.

The default judge reads images just as `classify` does, so the three share their cached features.
"""

import dataclasses
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from vit_jax.config import load_config
from vit_jax.config.keys import flatten, nest
from vit_jax.data.image_split import ImageSplit
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.transfer.config import completed
from vit_jax.transfer.features import MAX_FOR_CHOOSING, Features, feature_sets

# A head is fitted to whatever features it gets, so a judge may use the faster precision.
DEFAULT_OPTIONS = LoadOptions(precision="auto")


def judge_of(
    model: Classifier | str | Path | None,
    load_options: LoadOptions = DEFAULT_OPTIONS,
    purpose: str = "audit",
) -> Classifier:
    """Loads the model that the user has named, or else the backbone of `classify`."""
    if isinstance(model, Classifier):
        return model
    if model is not None:
        return load_classifier(model, load_options, purpose)
    config = _classify_config()
    judge = load_classifier(config.init_from, load_options, purpose, config.data.image_size)
    judge.preprocessing = dataclasses.replace(
        judge.preprocessing, resize=config.data.resize, crop_fraction=1.0
    )
    return judge


def _classify_config() -> ConfigDict:
    """Returns the config of `classify`, with `data.image_size` and `data.resize` filled in."""
    return nest(completed(flatten(load_config("classify"))))


class JudgedFeatures:
    """Computes a judge's features of a source that has `count` images, or finds them in the cache.

    On a small source, `classify` reads every block of every image in one pass. A judge that runs
    that same pass takes hardly longer, and whichever command comes second need not run the model.
    """

    def __init__(self, judge: Classifier, count: int) -> None:
        config = _classify_config()
        fit = judge.preprocessing
        reads_alike = (fit.size, fit.resize) == (config.data.image_size, config.data.resize)
        self._shares_a_pass = reads_alike and not judge.class_names and count <= MAX_FOR_CHOOSING
        self._sets = feature_sets(config.transfer.features, judge.module, fit.size).values()
        self._features = Features(judge.runner)

    def of(self, images: ImageSplit, title: str = "") -> np.ndarray:
        if self._shares_a_pass:
            return self._features.last_block(images, self._sets, title)
        return self._features.runner.cached(images, title)
