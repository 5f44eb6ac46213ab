"""Gives a classifier that began from pretrained weights a way to tell images unlike its own."""

import numpy as np
from flax.traverse_util import unflatten_dict

from vit_jax.data.examples import NO_LABEL
from vit_jax.data.sampling import sample
from vit_jax.datasets.blocks import blocks_of
from vit_jax.datasets.groups import group_numbers
from vit_jax.inference.familiarity import MAX_REMEMBERED, Familiarity
from vit_jax.inference.image_runner import batches_of, forward_of, pick_head_inputs
from vit_jax.runtime import hosts
from vit_jax.training.callbacks import Callback, Outcome
from vit_jax.training.state import Variables
from vit_jax.transfer.probe_model import ProbeModel
from vit_jax.workdir.metadata import FAMILIARITY_FILE, write_arrays


class FitFamiliarity(Callback):
    def on_end(self, outcome: Outcome) -> Outcome:
        task = self.experiment.task
        if task.names and not task.wrap_backbone:
            familiarity = self._fit(unflatten_dict(outcome.model, sep="/"))
            if familiarity and hosts.is_primary():
                write_arrays(self.run.workdir / FAMILIARITY_FILE, vars(familiarity))
        return outcome

    def _fit(self, variables: Variables) -> Familiarity | None:
        experiment = self.experiment
        data = experiment.data
        model = experiment.model
        categorical = experiment.task.categorical
        placement = experiment.step.placement
        forward = forward_of(model.module, data.preprocessing, placement, pick_head_inputs)

        def features(split: str, rows: np.ndarray) -> np.ndarray:
            if isinstance(model, ProbeModel):
                return model.features[split].features[rows]
            images = data.splits[split].take(rows)
            return np.concatenate(
                list(batches_of(forward, variables, images, f"Features of {split}"))
            )

        train = data.splits["train"].examples
        rows = np.flatnonzero(train.labels != NO_LABEL)
        blocks = blocks_of(train)
        blocks = None if blocks is None else blocks[rows]
        rows = rows[sample(train.labels[rows] * categorical, MAX_REMEMBERED, 0, blocks)]
        train = train.take(rows)
        bank = features("train", rows)
        groups = train.columns.get("group", np.arange(len(train)))
        if "group" not in train.columns and not train.curated:
            groups = group_numbers(train, experiment.config.data.group, bank, categorical)[0]
        if "val" not in data.splits or data.is_cross_validated:
            return Familiarity.fit(bank, bank[:0], groups)
        val_rows = sample(np.zeros(len(data.splits["val"]), int), MAX_REMEMBERED, seed=0)
        return Familiarity.fit(bank, features("val", val_rows), groups)
