"""The model of `init_from` before any training, as a source of features."""

import copy
import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vit_jax.data.examples import Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.summaries import UNREADABLE, content_hashes
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.messages import InputError
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.tasks.task import Task
from vit_jax.training.dataset import normalised, preprocessing_for
from vit_jax.transfer import weights
from vit_jax.transfer.features import LAST, Features, feature_sets
from vit_jax.transfer.head import head_of
from vit_jax.transfer.trained_head import pooled_features

# Of more images, the grid is computed only if it is chosen. It takes 75 kB for each image.
MAX_WITH_EVERY_SET = 5000


@dataclasses.dataclass(frozen=True)
class FrozenStart:
    config: ConfigDict
    task: Task
    start: Classifier
    _features: dict[Preprocessing, Features] = dataclasses.field(default_factory=dict)

    def has_plain_head(self) -> bool:
        """Says whether the outputs are those of one dense layer with a bias, like the solver's."""
        try:
            return head_of(self._runner(self.start.preprocessing, as_pretrained=True)).use_bias
        except InputError:
            return False

    def features(self, fit: Preprocessing) -> Features:
        if fit not in self._features:
            # Fine-tuning may add weights, which give no features until they are trained.
            is_probe = self.config.transfer.method == "linear_probe"
            self._features[fit] = Features(self._runner(fit, as_pretrained=not is_probe))
        return self._features[fit]

    def vectors(self, examples: Examples) -> np.ndarray:
        """Returns a vector for each image, to find near-copies by. An unreadable one's is zero.

        A probe goes on to use the same pass, so its other features are computed here too.
        """
        config = self.config
        fit = preprocessing_for(config, self.task, examples.reading, self.start.preprocessing)
        examples = examples.read_with(**fit.reading)
        split = ImageSplit(examples, fit, content_hashes(examples), None, 0.0)
        rows = np.flatnonzero(split.hashes != UNREADABLE)
        if not len(rows):
            return np.zeros((len(split), 1), np.float32)
        readable = split.take(rows)
        features = self.features(normalised(config, readable, self.start.preprocessing))
        if wraps_backbone(features.runner.module):
            found = pooled_features(features.runner, readable)
        else:
            features.compute(readable, self._sets_in_first_pass(features, len(rows)), "Features")
            found = features.read(readable.hashes, LAST.taps)
        every = np.zeros((len(split), found.shape[1]), np.float32)
        every[rows] = found
        return every

    def _sets_in_first_pass(self, features: Features, count: int) -> list[Any]:
        keys = self.config.transfer
        is_for_probe = keys.method == "linear_probe" or (keys.from_probe and not keys.probe_size)
        if not is_for_probe:
            return [LAST]
        runner = features.runner
        sets = feature_sets(keys.features, runner.module, runner.preprocessing.size).values()
        is_chosen = len(sets) == 1
        return [LAST, *(x for x in sets if is_chosen or not x.cells or count <= MAX_WITH_EVERY_SET)]

    def _runner(self, fit: Preprocessing, *, as_pretrained: bool) -> ImageRunner:
        """The head is a stand-in with two outputs, since the task has not yet seen the labels."""
        module, arrays = weights.fitted(self.config, self.start, fit, as_pretrained=as_pretrained)
        stand_in = copy.copy(self.task)
        stand_in.names = ["first", "second"]
        module, arrays = weights.with_new_head(module, arrays, stand_in, fit)
        if not as_pretrained:
            arrays = weights.matching(self.config, weights.shapes_of(module, fit), arrays)
        return weights.frozen_runner(self.config, module, arrays, fit)
