"""`transfer.method=linear_probe`: a run whose step sees only the head and cached features."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from vit_jax.datasets.dataset import ImageData
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.runtime import hosts
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.placement import Placement
from vit_jax.tasks.task import Task
from vit_jax.training.callbacks import Callback, Outcome
from vit_jax.training.experiment import Experiment, Predictor
from vit_jax.training.state import TrainState
from vit_jax.transfer.pretrained_model import PretrainedModel
from vit_jax.transfer.probe import FeatureSplit, FittedHeads, Probe, judges_each_image
from vit_jax.workdir.metadata import OUT_OF_FOLD_FILE, write_arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeModel(PretrainedModel):
    """The state still holds the whole model, with all but its head frozen."""

    probe: Probe

    @classmethod
    def of(
        cls, config: ConfigDict, task: Task, data: ImageData, whole: PretrainedModel
    ) -> "ProbeModel":
        weights = whole.init_inputs
        changes: dict[str, Any] = {
            "probe": Probe.of(config, task, data, whole.module, weights),
            "cpu_micro_batch": 1 if wraps_backbone(whole.module) else config.train.batch_size,
            "learning_rate_scales": {n: float(n.startswith("params/head/")) for n in weights},
        }
        return cls(**(vars(whole) | changes))

    @property
    def trained_part(self) -> nn.Module:
        return self.probe.head

    @property
    def features(self) -> dict[str, FeatureSplit]:
        return self.probe.splits

    def heads(self, config: ConfigDict) -> FittedHeads | None:
        """Returns the folds' heads, where the run needs them for its scores or its thresholds."""
        task = self.probe.task
        has_thresholds = task.thresholds and judges_each_image(task)
        return (
            self.probe.fit(config) if self.probe.data.is_cross_validated or has_thresholds else None
        )

    def first_inputs(self, config: ConfigDict) -> Any:
        return self.init_inputs

    def weights_of(self, state: TrainState, config: ConfigDict) -> dict[str, Any]:
        heads = self.heads(config)
        return heads.with_thresholds(state.weights()) if heads else state.weights()

    def inputs_of(self, splits: dict[str, Any]) -> dict[str, Any]:
        return {name: self.features[name] for name in splits}

    def predictor(self, experiment: Experiment, placement: Placement) -> Predictor:
        apply = functools.partial(self.probe.head.apply, train=False)
        if not wraps_backbone(self.module):
            head = jax.jit(apply)
            return lambda variables, split, title: [np.asarray(head(variables, split.features))]
        # Maps of features are stored in 16 bits, and are too large for one batch.
        forward = Forward(
            lambda variables, maps: apply(variables, maps.astype("float32")), placement
        )
        return lambda variables, split, title: forward.batches(
            variables, split.features.__getitem__, len(split)
        )


class SaveOutOfFold(Callback):
    """Stores the out-of-fold outputs of a cross-validated run, for `evaluate` and `report`."""

    def on_end(self, outcome: Outcome) -> Outcome:
        data = self.experiment.data
        heads = data.is_cross_validated and self.experiment.model.heads(self.experiment.config)
        if not heads:
            return outcome
        if hosts.is_primary():
            write_arrays(self.run.workdir / OUT_OF_FOLD_FILE, vars(heads.out_of_fold))
        return dataclasses.replace(outcome, results=outcome.results | {"folds": data.folds})
