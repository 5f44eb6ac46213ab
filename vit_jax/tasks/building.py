"""From a config to a task: its data and its model, with every check that needs no compiling."""

import flax.linen as nn
from ml_collections import ConfigDict

from vit_jax import inference
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sources import experiment_splits
from vit_jax.data.splits import read_splits, warn_of_leaks
from vit_jax.models import ResNet, ViT
from vit_jax.models.stems import ConvStem
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.combinations import model_dimensions
from vit_jax.tasks.distillation import Distillation
from vit_jax.tasks.task import Task


def build_task(config: ConfigDict, module: nn.Module | None = None) -> Task:
    teacher = inference.load(config.teacher) if config.teacher else None
    source = experiment_splits(config.data)
    if module is None:
        module = build_image_model(config, len(source.class_names))
    splits = read_splits(
        source.splits,
        Preprocessing(config.data.image_size, config.data.resize),
        stream=config.runtime.stream,
        skip_unreadable=config.data.skip_unreadable,
    )
    warn_of_leaks(splits)
    if teacher:
        return Distillation(config, module, source.class_names, splits, teacher)
    return Classification(config, module, source.class_names, splits)


def build_image_model(config: ConfigDict, num_classes: int) -> nn.Module:
    channels = config.stem.channels
    residual_layers = config.stem.residual_layers or (0,) * len(channels)
    stem = ConvStem(channels, residual_layers, config.stem.norm, config.stem.whiten_stride)
    if config.model.name == "resnet":
        return ResNet(num_classes, stem)
    fields = config.model.to_dict() | model_dimensions(config)
    del fields["name"], fields["size"]
    return ViT(num_classes, stem=stem if channels else None, **fields)
