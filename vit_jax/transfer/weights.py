"""Fits pretrained weights to a run's model: its architecture, channels, head and frozen parts."""

from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from vit_jax.config import patterns
from vit_jax.config.keys import changed
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.image_runner import ImageRunner, inference_runtime
from vit_jax.messages import InputError, cause_of, listed, say, say_once
from vit_jax.models import ViT
from vit_jax.models.backbone import Backbone
from vit_jax.models.conventions import HEADS, fields_of
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.pretrained.checkpoint import with_channels
from vit_jax.runtime.precision import resolved_precision
from vit_jax.tasks.task import Task
from vit_jax.transfer.changed_model import changed_model
from vit_jax.transfer.config import architecture_changes
from vit_jax.workdir.metadata import Weights
from vit_jax.workdir.rebuilding import variable_shapes

REGISTERS = "params/register_tokens/tokens"


def fitted(
    config: ConfigDict, source: Classifier, fit: Preprocessing, *, as_pretrained: bool = False
) -> tuple[Any, Weights]:
    """Returns the architecture that the config asks for, without LoRA, and the pretrained weights.

    `as_pretrained` leaves out the changes that might not fit those weights.
    """
    module: Any = source.module
    weights = _adapted(source, fit)
    if getattr(module, "head_blocks", ()):  # A probe chose these for its own data and head.
        module = module.clone(head_blocks=(), head_grid=0, num_classes=0)
        weights = {name: x for name, x in weights.items() if not name.startswith(HEADS)}
    if as_pretrained and architecture_changes(config):
        return module, weights
    if wraps_backbone(module):
        backbone = _with_options(changed_model(config, module.backbone), config)
        return module.clone(backbone=backbone), weights
    is_mean = config.model.get("pool") == "mean" and isinstance(module, ViT)
    if is_mean and not _gives_up_class_token(config, weights):
        module, weights = _with_mean_pooling(module, weights)
    before = getattr(module, "learned", [])
    module = _with_options(changed_model(config, module), config)
    return module, _with_position_rows(weights, before, getattr(module, "learned", []))


def _gives_up_class_token(config: ConfigDict, weights: Weights) -> bool:
    """Says whether the config drops the class token, or leaves it no room among the registers."""
    dropped = patterns.chosen("transfer.drop", config.transfer.drop, weights)
    return bool(dropped.get("params/cls_token") or config.model.registers)


def _with_mean_pooling(module: ViT, weights: Weights) -> tuple[ViT, Weights]:
    """Has the head read the patches' mean, and leaves what the blocks compute as it was.

    The blocks were trained with a class token beside the patches. So that token stays, with its
    position added, as a register: a token that the head does not read.
    """
    pooled = module.clone(pool="mean")
    weights = {name: x for name, x in weights.items() if "/attention_pool/" not in name}
    if "cls_token" not in module.learned:
        return pooled, weights
    token = weights.pop("params/cls_token")
    if "params/positions" in weights:
        token = token + weights["params/positions"][:, :1]
    weights[REGISTERS] = np.hstack([token, weights[REGISTERS]]) if module.registers else token
    weights = _with_position_rows(weights, module.learned, pooled.learned)
    return pooled.clone(registers=module.registers + 1), weights


def _with_position_rows(weights: Weights, before: list[str], after: list[str]) -> Weights:
    """Keeps each token's position when the learned tokens before the patches change."""
    table = weights.get("params/positions")
    if before == after or table is None:
        return weights
    zeros = np.zeros_like(table[:, :1])
    rows = [table[:, [before.index(name)]] if name in before else zeros for name in after]
    return weights | {"params/positions": np.hstack([*rows, table[:, len(before) :]])}


def first_blocks(vit: Any, weights: Weights, depth: int) -> tuple[nn.Module, Weights]:
    """Returns the ViT without the blocks after the first `depth`."""
    dropped = tuple(f"params/block_{index}/" for index in range(depth, vit.depth))
    return vit.clone(depth=depth), {n: x for n, x in weights.items() if not n.startswith(dropped)}


def frozen_runner(
    config: ConfigDict, module: nn.Module, weights: Weights, fit: Preprocessing
) -> ImageRunner:
    """Returns the runner that computes a probe's features, in `transfer.precision`."""
    precision = resolved_precision(config.transfer.precision, weights)
    return ImageRunner(module, weights, fit, inference_runtime(config), precision)


def with_lora(module: Any, rank: int) -> nn.Module:
    if wraps_backbone(module):
        return module.clone(backbone=with_lora(module.backbone, rank))
    if rank and not isinstance(module, ViT):
        raise InputError("transfer.lora_rank is for a ViT, and this model is none. Leave it out.")
    return module.clone(lora_rank=rank) if rank else module


def shapes_of(module: nn.Module, fit: Preprocessing) -> dict[str, Any]:
    try:
        return variable_shapes(module, fit.shape)
    except InputError:
        raise
    except (TypeError, ValueError) as error:  # Such as heads that do not divide the width.
        raise InputError(
            f"The config's model keys do not fit init_from or its images: {cause_of(error)}"
        ) from error


def matching(config: ConfigDict, shapes: dict[str, Any], weights: Weights) -> Weights:
    """Returns the weights that fit the model by name and shape, and lists the others."""
    kept = {n: x for n, x in weights.items() if n in shapes and shapes[n].shape == x.shape}
    new = [name for name in shapes if name not in kept]
    unused = [name for name in weights if name not in kept]
    allowed = patterns.chosen("transfer.drop", config.transfer.drop, weights)
    if lost := [name for name in unused if not allowed.get(name)]:
        raise InputError(
            f"With {', '.join(changed(config, 'model.', 'stem.'))}, the model has no place for "
            f"these weights of init_from:{listed(patterns.summary(lost))}\nUndo that, or allow "
            "their loss by patterns of their names. --config.transfer.drop='*' allows any."
        )
    if new and config.transfer.method == "linear_probe":
        raise InputError(
            f"A probe would never train these new weights:{listed(patterns.summary(new))}\n"
            "Use --config=finetune."
        )
    for title, names, every in (("New", new, shapes), ("Unused", unused, weights)):
        if names:
            count = sum(every[name].size for name in names)
            say(f"{title} weights ({count:,}):{listed(patterns.summary(names), 40)}")
    return kept


def learning_rate_scales(
    keys: ConfigDict,
    frozen_blocks: int,
    has_lora: bool,
    names: Collection[str],
    new: Collection[str],
    backbone: Callable[[], Backbone],
) -> dict[str, float]:
    """Returns each parameter's multiple of the learning rate, by the `transfer` keys. 0 freezes."""
    scales = dict.fromkeys(names, 1.0)
    frozen = dict.fromkeys(names, False)
    if has_lora:
        frozen = {name: name not in new and not name.startswith(HEADS) for name in names}
    if frozen_blocks or keys.layer_decay != 1:
        found = backbone()
        if frozen_blocks > len(found.blocks):
            raise InputError(
                f"transfer.freeze_blocks={frozen_blocks}, but init_from has "
                f"{len(found.blocks)} blocks. Set it lower: 0 trains everything."
            )
        for name in names:
            # Early layers hold general features, which need the least change. New weights hold
            # none, so they train at the full rate wherever they are.
            is_old = name not in new or "/lora_" in name
            layer = found.layers[name] if is_old else len(found.blocks) + 1
            scales[name] = keys.layer_decay ** (len(found.blocks) + 1 - layer)
            frozen[name] |= bool(frozen_blocks) and layer <= frozen_blocks
    frozen |= patterns.chosen("transfer.freeze", keys.freeze, names)
    return {name: 0.0 if frozen[name] else scales[name] for name in names}


def _with_options(source: Any, config: ConfigDict) -> nn.Module:
    """Sets the config's dropout, pooling and windows, which fit any pretrained weights."""
    keys = config.model
    if "size" not in keys:  # A model of the user's own has been built with all its keys.
        return source
    asked = {name: keys[name] for name in ("dropout", "drop_path", "window") if keys[name]}
    if lacking := [f"model.{name}" for name in asked if name not in fields_of(source)]:
        raise InputError(f"The model of init_from has no {' or '.join(lacking)}. Set that to 0.")
    if keys.window:
        asked["global_every"] = keys.global_every
    if not hasattr(source, "pooled"):  # A model of the user's own keeps its rates, unless asked.
        return source.clone(**asked)
    pool = source.pool if keys.pool == "auto" else keys.pool
    return source.clone(
        **asked | {"pool": pool, "dropout": keys.dropout, "drop_path": keys.drop_path}
    )


def _adapted(source: Classifier, fit: Preprocessing) -> Weights:
    """Returns the pretrained weights, with their first layer adapted to the data's channels."""
    before = source.preprocessing.shape[2]
    channels = fit.shape[2]
    if channels == before:
        return dict(source.weights)
    wanted = variable_shapes(source.module, fit.shape)
    first = {name: x for name, x in source.weights.items() if x.shape != wanted[name].shape}
    if before != 3 or any(x.ndim != 4 or x.shape[2] != 3 for x in first.values()):
        raise InputError(
            f"init_from takes {before} channel(s), and the data has {channels}. Only a first layer "
            "that is a plain convolution of RGB can be adapted. Start from another model."
        )
    say_once(f"Adapted to {channels} channel(s): {', '.join(first)}.")
    return source.weights | {name: with_channels(x, channels) for name, x in first.items()}


def with_new_head(
    module: Any, weights: Weights, task: Task, fit: Preprocessing
) -> tuple[nn.Module, Weights]:
    """Gives a model the task's head, at zero, so that its first gradients disturb nothing."""
    weights = {name: x for name, x in weights.items() if not name.startswith(HEADS)}
    if wraps_backbone(module):
        module = module.backbone
        weights = {name.replace("/backbone/", "/", 1): x for name, x in weights.items()}
    if getattr(module, "head", None) == "mlp":
        module = module.clone(head="linear")
    if task.wrap_backbone:
        module = task.wrap_backbone(module.clone(num_classes=0))
        weights = {name.replace("/", "/backbone/", 1): x for name, x in weights.items()}
    else:
        module = module.clone(num_classes=len(task.names))
    shapes = shapes_of(module, fit)
    if task.names and not task.wrap_backbone and "params/head/kernel" not in shapes:
        raise InputError('To be given a new head, the model must end in an nn.Dense named "head".')
    head = {n: np.zeros(x.shape, x.dtype) for n, x in shapes.items() if n.startswith(HEADS)}
    return module, weights | head
