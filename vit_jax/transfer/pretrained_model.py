"""A model whose first weights are another model's: which head it gets, and what is frozen."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from vit_jax.datasets.dataset import ImageData
from vit_jax.datasets.seen import Seen
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import say
from vit_jax.models import ViT
from vit_jax.models.backbone import Backbone
from vit_jax.models.conventions import HEADS, STORED
from vit_jax.models.wrapped import backbone_of, wraps_backbone
from vit_jax.runtime.placement import cpu_micro_batch
from vit_jax.tasks.task import Task
from vit_jax.training.experiment import Model
from vit_jax.training.state import Variables
from vit_jax.transfer import weights as transfer
from vit_jax.transfer.config import architecture_changes
from vit_jax.workdir.metadata import Weights

FRACTION_DROPPED = {"first half": 0.5, "first three quarters": 0.25}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedModel(Model):
    seen: Seen  # What the first weights were trained on.
    is_usable: bool  # Whether the model can do the task before any step.
    scores_test: bool = True

    def scores(self, experiment: Any, variables: Variables, *, last: bool) -> dict[str, float]:
        splits = experiment.data.splits
        scored = {name: x for name, x in splits.items() if name != "test" or self.scores_test}
        return experiment.score(variables, scored, last=last)


def pretrained_model(
    config: ConfigDict,
    task: Task,
    data: ImageData,
    start: Classifier,
    *,
    may_keep_head: bool,
    blocks: str = "all",
) -> PretrainedModel:
    """Returns the model to train. Blocks before its `blocks` are frozen, and later ones dropped."""
    keys = config.transfer
    fit = data.preprocessing
    plain, weights = transfer.fitted(config, start, fit)
    frozen_blocks = keys.freeze_blocks
    if blocks in FRACTION_DROPPED:
        depth = plain.depth - int(plain.depth * FRACTION_DROPPED[blocks])
        plain, weights = transfer.first_blocks(plain, weights, depth)
        say(f"Fine-tuning only the first {plain.depth} blocks, which suit these images best.")
    elif blocks == "last half":
        frozen_blocks = plain.depth // 2
        say(f"Freezing the first {frozen_blocks} blocks, and fine-tuning the others.")
    keeps_head = may_keep_head and _keeps_head(task, data, start, plain)
    if keeps_head:
        say("Keeping the head of init_from, which has the same classes as the data.")
    else:
        if task.names:
            say(f"Giving init_from a new head, with {len(task.names)} output(s).")
        plain, weights = transfer.with_new_head(plain, weights, task, fit)

    rank = keys.lora_rank
    if rank and keys.choose_blocks and not isinstance(backbone_of(plain), ViT):
        say("Note: LoRA is for a ViT. This model's own weights are trained instead, more slowly.")
        rank = 0
    module = transfer.with_lora(plain, rank)
    is_changed = bool(architecture_changes(config))
    shapes: dict[str, Any] = weights
    has_new_pool = getattr(start.module, "pool", None) != getattr(module, "pool", None)
    if is_changed or has_new_pool or rank or keys.drop:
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

    scales = transfer.learning_rate_scales(keys, frozen_blocks, bool(rank), names, new, backbone)
    if blocks == "first half":  # Early blocks bear a learning rate that would disturb late ones.
        scales = {name: 2 * scale for name, scale in scales.items()}
    if keys.lora_rank and not rank:  # LoRA's learning rate would wreck pretrained weights.
        scales = {n: x if n in new or n.startswith(HEADS) else x / 10 for n, x in scales.items()}
    # Features need no head. A changed model is not yet worth comparing with.
    is_usable = (keeps_head or not task.names) and not is_changed
    return PretrainedModel(
        module=module,
        init=init,
        init_inputs=weights | ({"pixels": data.splits["train"].even_sample()} if whitens else {}),
        cpu_micro_batch=cpu_micro_batch(module, fit.size),
        learning_rate_scales=scales,
        seen=start.seen if keeps_head else Seen(start.seen.body),
        is_usable=is_usable,
    )


def _keeps_head(task: Task, data: ImageData, start: Classifier, module: Any) -> bool:
    """Says whether the head of init_from fits the run, and has seen none of its held-out images."""
    return (
        bool(task.names)
        and start.class_names == task.names
        and not getattr(start.module, "head_blocks", ())
        and getattr(start.module, "pool", None) == getattr(module, "pool", None)
        and wraps_backbone(module) == bool(task.wrap_backbone)
        and data.preprocessing.channels == start.preprocessing.channels
        and not data.holds_out_any(start.seen.head)
    )
