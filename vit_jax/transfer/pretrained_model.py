"""A model whose first weights are another model's: which head it gets, and what is frozen."""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax.datasets.dataset import ImageData
from vit_jax.datasets.seen import Seen
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError, say
from vit_jax.models.backbone import Backbone
from vit_jax.models.conventions import STORED
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.runtime.placement import cpu_micro_batch
from vit_jax.tasks.task import Task
from vit_jax.training.experiment import Model
from vit_jax.training.state import Variables
from vit_jax.transfer import probe as probes
from vit_jax.transfer import weights as transfer
from vit_jax.transfer.config import architecture_changes
from vit_jax.transfer.probe import FittedHeads, Probe
from vit_jax.workdir.metadata import Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedModel(Model):
    seen: Seen  # What the first weights were trained on.
    is_usable: bool  # Whether the model can do the task before any step.
    # Whether the run ends with its first weights, having too little data to fine-tune by.
    keeps_first_weights: bool
    probe: Probe | None  # Of a run that fits its head on cached features.

    def heads(self, config: ConfigDict) -> FittedHeads | None:
        """Returns the heads that are fitted on cached features, if this run has any."""
        return (
            self.probe.fit(probes.first_head_config(config, self.probe.task))
            if self.probe
            else None
        )

    def first_inputs(self, config: ConfigDict) -> Any:
        heads = self.heads(config)
        return (
            self.init_inputs | heads.with_thresholds(heads.weights) if heads else self.init_inputs
        )

    def scores(self, experiment: Any, variables: Variables, *, last: bool) -> dict[str, float]:
        splits = experiment.data.splits
        heads = self.heads(experiment.config) if experiment.data.is_cross_validated else None
        if not heads:
            return experiment.score(variables, self.inputs_of(splits), last=last)
        if not last:
            return {}
        # The model is trained on every image, so each is scored by the head of another fold.
        outputs = heads.out_of_fold
        return experiment.task.evaluate(lambda split, _: [outputs.of(split.hashes)], splits)

    def inputs_of(self, splits: dict[str, Any]) -> dict[str, Any]:
        """Returns the splits in the form that the `trained_part` reads."""
        return splits

    def flops_before_training(self) -> float:
        return self.probe.feature_flops() if self.probe else 0.0


def pretrained_model(
    config: ConfigDict, task: Task, data: ImageData, start: Classifier
) -> PretrainedModel:
    keys = config.transfer
    fit = data.preprocessing
    plain, weights = transfer.fitted(config, start, fit)
    keeps_head = _keeps_head(config, task, data, start, plain)
    if not keeps_head:
        plain, weights = transfer.with_new_head(plain, weights, task, fit)

    module = transfer.with_lora(plain, keys.lora_rank)
    is_changed = bool(architecture_changes(config))
    shapes: dict[str, Any] = weights
    has_new_pool = getattr(start.module, "pool", None) != getattr(module, "pool", None)
    if is_changed or has_new_pool or keys.lora_rank or keys.drop:
        shapes = transfer.shapes_of(module, fit)
        weights = transfer.matching(config, shapes, weights)
    names = [name for name in shapes if name.startswith("params/")]
    new = {name for name in shapes if name not in weights}
    if task.wrap_backbone and not keeps_head:  # A head of several layers cannot start at zero.
        new |= {name for name in names if name.startswith("params/head/")}
    whitens = any(name.startswith("constants/") for name in new)  # Whitening needs images.

    def init(key: jax.Array, inputs: Weights) -> Variables:
        images = fit.normalize(inputs["pixels"]) if whitens else jnp.zeros((1, *fit.shape))
        drawn = module.init(key, images, train=False, mutable=STORED) if new else {}
        drawn = flatten_dict(drawn, sep="/")
        return unflatten_dict({n: drawn[n] if n in new else inputs[n] for n in shapes}, sep="/")

    def backbone() -> Backbone:
        return Backbone.of(module, fit.size, fit.shape[2])

    probe_comes_first = probes.comes_first(config, task)
    probe = None
    if probe_comes_first and not keeps_head:
        probe = _first_probe(config, task, data, plain, weights)
    # Features need no head. A changed model is not yet worth comparing with.
    is_usable = (keeps_head or bool(probe) or not task.names) and not is_changed
    return PretrainedModel(
        module=module,
        init=init,
        init_inputs=weights | ({"pixels": data.splits["train"].even_sample()} if whitens else {}),
        cpu_micro_batch=cpu_micro_batch(module, fit.size),
        learning_rate_scales=transfer.learning_rate_scales(keys, names, new, backbone),
        seen=start.seen if keeps_head else Seen(start.seen.body),
        is_usable=is_usable,
        keeps_first_weights=is_usable and probe_comes_first and data.is_too_small_to_tune,
        probe=probe,
    )


def _keeps_head(
    config: ConfigDict, task: Task, data: ImageData, start: Classifier, module: Any
) -> bool:
    """Decides whether the run goes on with the head of init_from, and tells the user."""
    fits = (
        config.transfer.method == "finetune"
        and not config.transfer.new_head
        and bool(task.names)
        and start.class_names == task.names
        and getattr(start.module, "pool", None) == getattr(module, "pool", None)
        and wraps_backbone(module) == bool(task.wrap_backbone)
        and data.preprocessing.channels == start.preprocessing.channels
    )
    if not fits:
        if task.names:
            say(f"Giving init_from a new head, with {len(task.names)} output(s).")
        return False
    was_a_probe = bool(start.seen.head)
    is_refitted = probes.comes_first(config, task) and (was_a_probe or data.is_too_small_to_tune)
    if is_refitted or data.holds_out_any(start.seen.head):
        say("The head of init_from is fitted anew, on this run's training images.")
        return False
    say("Keeping the head of init_from, which has the same classes as the data.")
    return True


def _first_probe(
    config: ConfigDict, task: Task, data: ImageData, module: Any, weights: Weights
) -> Probe | None:
    """Returns the probe that gives fine-tuning its first head, where there can be one."""
    if data.large_split:
        say("Note: the head starts from zero, since a probe would read every image first.")
        return None
    unsmoothed = copy.copy(task)
    vars(unsmoothed).update(label_smoothing=0.0)
    try:
        return Probe.of(config, unsmoothed, data, module, weights)
    except InputError as error:  # The model changes its head's outputs.
        if not data.is_cross_validated:
            return None
        raise InputError(
            "This model's head cannot be fitted alone. Add --config.transfer.from_probe=false."
        ) from error
