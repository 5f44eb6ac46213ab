"""Fits pretrained weights to a run's model: its architecture, channels, head and frozen parts."""

from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import numpy as np
from ml_collections import ConfigDict

from vit_jax.config import patterns
from vit_jax.config.builders import changed_model
from vit_jax.config.combinations import architecture_changes, changed
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.inference.classifier import Classifier
from vit_jax.messages import InputError, cause_of, listed, say, say_once
from vit_jax.models import Segmenter, ViT
from vit_jax.models.backbone import HEADS, Backbone, fields_of
from vit_jax.pretrained.checkpoint import with_channels
from vit_jax.workdir.metadata import Weights
from vit_jax.workdir.module_checks import variable_shapes


def fitted(
    config: ConfigDict, source: Classifier, fit: Preprocessing, *, as_pretrained: bool = False
) -> tuple[Any, Weights]:
    """Gives the architecture that the config asks for, without LoRA, and the pretrained weights.

    `as_pretrained` leaves out the changes that might not fit those weights.
    """

    def rebuilt(module: Any) -> nn.Module:
        if isinstance(module, Segmenter):
            return module.clone(backbone=rebuilt(module.backbone))
        if as_pretrained and architecture_changes(config):
            return module
        return _with_options(changed_model(config, module), config)

    module, weights = rebuilt(source.module), _adapted(source, fit)
    old, new = (getattr(x, "learned", []) for x in (source.module, module))
    if old != new and (table := weights.get("params/positions")) is not None:
        # The patches keep their positions when a learned token comes or goes.
        rows = [table[:, [old.index(x)]] if x in old else 0 * table[:, :1] for x in new]
        weights = weights | {"params/positions": np.hstack([*rows, table[:, len(old) :]])}
    return module, weights


def with_lora(module: Any, rank: int) -> nn.Module:
    if isinstance(module, Segmenter):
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
    """Gives the weights that fit the model by name and shape, and lists the others."""
    kept = {n: x for n, x in weights.items() if n in shapes and shapes[n].shape == x.shape}
    new, unused = ([name for name in each if name not in kept] for each in (shapes, weights))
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
    keys: ConfigDict, names: Collection[str], new: Collection[str], backbone: Callable[[], Backbone]
) -> dict[str, float]:
    """Gives each parameter's multiple of the learning rate, by the `transfer` keys. 0 freezes."""
    scales, frozen = dict.fromkeys(names, 1.0), dict.fromkeys(names, False)
    if keys.lora_rank:
        frozen = {name: name not in new and not name.startswith(HEADS) for name in names}
    if keys.freeze_blocks or keys.layer_decay != 1:
        found = backbone()
        if keys.freeze_blocks > len(found.blocks):
            raise InputError(
                f"transfer.freeze_blocks={keys.freeze_blocks}, but init_from has "
                f"{len(found.blocks)} blocks. Set it lower: 0 trains everything."
            )
        for name in names:
            # Early layers hold general features, which need the least change. New weights hold
            # none, so they train at the full rate wherever they are.
            is_old = name not in new or "/lora_" in name
            layer = found.layers[name] if is_old else len(found.blocks) + 1
            scales[name] = keys.layer_decay ** (len(found.blocks) + 1 - layer)
            frozen[name] |= bool(keys.freeze_blocks) and layer <= keys.freeze_blocks
    frozen |= patterns.chosen("transfer.freeze", keys.freeze, names)
    return {name: 0.0 if frozen[name] else scales[name] for name in names}


def _with_options(source: Any, config: ConfigDict) -> nn.Module:
    """Sets the config's dropout, pooling and windows."""
    keys = config.model
    if "size" not in keys:  # A model of the user's own has been built with all its keys.
        return source
    fields = fields_of(source)
    if keys.window and "window" not in fields:
        raise InputError("model.window is for a ViT, and init_from is none. Leave it out.")
    if keys.window:
        source = source.clone(window=keys.window, global_every=keys.global_every)
    if lacking := [
        f"model.{name}" for name in ("dropout", "drop_path") if keys[name] and name not in fields
    ]:
        say_once(f"Warning: the model of init_from has no use for {', '.join(lacking)}.")
    if not hasattr(source, "pooled"):  # A model of the user's own keeps its rates, unless asked.
        return source.clone(
            **{n: keys[n] for n in ("dropout", "drop_path") if keys[n] and n in fields}
        )
    pool = source.pool if keys.pool == "auto" else keys.pool
    return source.clone(pool=pool, dropout=keys.dropout, drop_path=keys.drop_path)


def _adapted(source: Classifier, fit: Preprocessing) -> Weights:
    """Gives the pretrained weights, with their first layer adapted to the data's channels."""
    before, channels = source.preprocessing.shape[2], fit.shape[2]
    if channels == before:
        return source.weights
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
    module: Any, weights: Weights, outputs: int, fit: Preprocessing, *, dense: bool
) -> tuple[nn.Module, Weights]:
    """The head starts at zero, so that its first gradients do not disturb the layers below."""
    weights = {name: x for name, x in weights.items() if not name.startswith(HEADS)}
    if isinstance(module, Segmenter):
        module = module.backbone
        weights = {name.replace("/backbone/", "/", 1): x for name, x in weights.items()}
    linear = {"head": "linear"} if getattr(module, "head", None) == "mlp" else {}
    module = module.clone(num_classes=0 if dense else outputs, **linear)
    if dense:
        module = Segmenter(module, outputs)
        weights = {name.replace("/", "/backbone/", 1): x for name, x in weights.items()}
    shapes = shapes_of(module, fit)
    if outputs and not dense and "params/head/kernel" not in shapes:
        raise InputError('To be given a new head, the model must end in an nn.Dense named "head".')
    return module, weights | {
        n: np.zeros(x.shape, x.dtype) for n, x in shapes.items() if n.startswith(HEADS)
    }


def warn_of_changes(keys: ConfigDict, source: Classifier) -> None:
    """For a run that goes on from an earlier one on the same data, and is compared with it."""
    before = source.metadata.as_config().data
    if before.source != keys.source:
        return
    for key, inherited in (("image_size", ()), ("resize", "auto")):
        if inherited not in (before[key], keys[key]) and before[key] != keys[key]:
            say(f"Warning: init_from had data.{key}={before[key]}, and this run has {keys[key]}.")
