"""Gives a classifier that began from pretrained weights a way to tell images unlike its own."""

from collections.abc import Callable

import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from vit_jax.data.examples import NO_LABEL
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.sampling import sample
from vit_jax.datasets.blocks import blocks_of
from vit_jax.datasets.dataset import ImageData
from vit_jax.datasets.groups import group_numbers
from vit_jax.inference.familiarity import MAX_REMEMBERED, Familiarity
from vit_jax.inference.image_runner import batches_of, forward_of, pick_summary
from vit_jax.runtime import hosts
from vit_jax.training.callbacks import Callback, Outcome
from vit_jax.transfer.trained_head import HeadOnFeatures, head_inputs
from vit_jax.workdir.metadata import FAMILIARITY_FILE, write_arrays


def fit_familiarity(
    config: ConfigDict, data: ImageData, summaries: Callable[[ImageSplit], np.ndarray]
) -> Familiarity:
    """Remembers a sample of `train`. `summaries` gives the model's vector for each image."""
    train = data.splits["train"]
    rows = np.flatnonzero(train.labels != NO_LABEL)
    blocks = blocks_of(train.examples)
    blocks = None if blocks is None else blocks[rows]
    rows = rows[sample(train.labels[rows] * data.categorical, MAX_REMEMBERED, 0, blocks)]
    bank = summaries(train.take(rows))
    examples = train.examples.take(rows)
    groups = examples.columns.get("group", np.arange(len(rows)))
    if "group" not in examples.columns and not examples.curated:
        groups = group_numbers(examples, config.data.group, bank, data.categorical)[0]
    if "val" not in data.splits or data.is_cross_validated:
        return Familiarity.fit(bank, bank[:0], groups)
    val = data.splits["val"]
    val_rows = sample(np.zeros(len(val), int), MAX_REMEMBERED, seed=0)
    return Familiarity.fit(bank, summaries(val.take(val_rows)), groups)


class FitFamiliarity(Callback):
    def on_end(self, outcome: Outcome) -> Outcome:
        experiment = self.experiment
        model = experiment.model
        if not experiment.task.names or experiment.task.wrap_backbone:
            return outcome
        variables = unflatten_dict(outcome.model, sep="/")
        fit = experiment.data.preprocessing
        forward = forward_of(model.module, fit, experiment.step.placement, pick_summary)

        def summaries(images: ImageSplit) -> np.ndarray:
            if isinstance(model, HeadOnFeatures):  # Its features are cached.
                return head_inputs(model.features["train"].backbone, images, "Features")
            return np.concatenate(list(batches_of(forward, variables, images, "Familiarity")))

        familiarity = fit_familiarity(experiment.config, experiment.data, summaries)
        if hosts.is_primary():
            write_arrays(self.run.workdir / FAMILIARITY_FILE, vars(familiarity))
        return outcome
