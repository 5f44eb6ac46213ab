"""From a config to a task: its data and its model, with every check that needs no compiling."""

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax.data.sources import experiment_splits
from vit_jax.data.splits import ImageData, read_splits, warn_of_leaks
from vit_jax.inference.loader import load_classifier
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.distillation import Distillation
from vit_jax.tasks.linear_probe import LinearProbe
from vit_jax.tasks.starts import FromScratch, Pretrained
from vit_jax.tasks.task import Task


def build_task(config: ConfigDict, module: nn.Module | None = None) -> Task:
    if config.task == "translation":
        from vit_jax.tasks.translation import Translation

        return Translation(config)
    source = experiment_splits(config.data)
    teacher = load_classifier(config.teacher, "teacher") if config.teacher else None
    pretrained = Pretrained(config, source.class_names) if config.init_from else None
    start = pretrained or FromScratch(config, len(source.class_names), module)
    splits = read_splits(
        source.splits,
        start.geometry,
        stream=config.runtime.stream,
        skip_unreadable=config.data.skip_unreadable,
    )
    warn_of_leaks(splits)
    if pretrained:
        pretrained.warn_of_changes(config.data, splits)
    data = ImageData(source.class_names, splits)
    if teacher:
        return Distillation(config, data, start, teacher)
    if pretrained and config.transfer.method == "linear_probe":
        return LinearProbe(config, data, pretrained)
    return Classification(config, data, start)
