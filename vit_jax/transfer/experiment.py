"""The builder of a run that starts from `init_from`, or that learns from a `teacher`."""

import copy
import dataclasses

import numpy as np
from ml_collections import ConfigDict

from vit_jax.cache import checksum
from vit_jax.data.examples import Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.loader import Loader
from vit_jax.data.summaries import UNREADABLE, content_hashes
from vit_jax.datasets.dataset import ImageData, load_images
from vit_jax.datasets.memory import Memory
from vit_jax.datasets.splitting import Needs
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.image_runner import ImageRunner, inference_runtime
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.tasks.task import Task
from vit_jax.training.build import image_experiment, image_sampler, new_model
from vit_jax.training.dataset import normalised, preprocessing_for
from vit_jax.training.experiment import Experiment, Inputs
from vit_jax.transfer import probe, weights
from vit_jax.transfer.distillation import with_teacher
from vit_jax.transfer.familiarity import FitFamiliarity
from vit_jax.transfer.pretrained_model import PretrainedModel, pretrained_model
from vit_jax.transfer.probe_model import ProbeModel, SaveOutOfFold
from vit_jax.transfer.selection import KeepStartUnlessBeaten


def build(config: ConfigDict, task: Task, inputs: Inputs, aspect: float = 0.0) -> Experiment:
    """With an `aspect`, the images have so many columns for each row, at the same area."""
    options = LoadOptions(inputs.permissions.files, inputs.permissions.allow_changed_code)
    start = None
    if config.init_from:
        sized = dataclasses.replace(options, aspect=aspect)
        start = load_classifier(
            config.init_from, sized, "init_from", config.data.image_size
        ).merged()
    teacher = load_classifier(config.teacher, options, "teacher") if config.teacher else None

    needs = _needs(config, task, start, teacher, inputs.dry_run)
    data = load_images(config, task, inputs.workdir, inputs.data, needs)
    if teacher:
        data = dataclasses.replace(data, seen_by_others=teacher.seen.whole)
    if start:
        experiment = _from_pretrained(config, task, inputs, data, start)
    else:
        model = new_model(config, task, data, inputs.module)
        experiment = image_experiment(config, task, inputs, data, model)
    return with_teacher(experiment, teacher) if teacher else experiment


def _from_pretrained(
    config: ConfigDict, task: Task, inputs: Inputs, data: ImageData, start: Classifier
) -> Experiment:
    model = pretrained_model(config, task, data, start)
    is_probe = config.transfer.method == "linear_probe"
    trains_only_the_head = is_probe or (model.keeps_first_weights and bool(model.probe))
    data = dataclasses.replace(data, seen_before=model.seen, only_head_learns=trains_only_the_head)
    if is_probe:
        experiment = _on_features(config, task, inputs, data, model)
    else:
        experiment = image_experiment(config, task, inputs, data, model)
    return dataclasses.replace(
        experiment,
        fingerprints={"init_from's weights": checksum(dict(start.weights))[:16]},
        callbacks=(KeepStartUnlessBeaten, *experiment.callbacks, SaveOutOfFold, FitFamiliarity),
    )


def _on_features(
    config: ConfigDict, task: Task, inputs: Inputs, data: ImageData, whole: PretrainedModel
) -> Experiment:
    """Returns the experiment that trains only the head, on each image's cached features."""
    model = ProbeModel.of(config, task, data, whole)
    sampler = image_sampler(config, data.splits["train"].labels)
    return Experiment(
        config=config,
        permissions=inputs.permissions,
        task=task,
        objective=task,
        data=data,
        model=model,
        loader=Loader(model.features["train"], task.collate, sampler),
        augment=probe.features_as_inputs,
        callbacks=data.callbacks,
    )


def _needs(
    config: ConfigDict,
    task: Task,
    start: Classifier | None,
    teacher: Classifier | None,
    dry_run: bool,
) -> Needs:
    """Tells the splitting what the models have seen, and lends it the start's features."""
    seen = Memory()
    if start and not config.data.score_seen:
        seen |= start.seen.body  # What only its head has seen is no bar: that is fitted anew.
    if teacher and not config.data.score_seen:
        seen |= teacher.seen.whole
    needs = Needs(task.categorical, task.labels, val=probe.comes_first(config, task), seen=seen)
    if not start:
        return needs
    is_probe = config.transfer.method == "linear_probe" and probe.judges_each_image(task)
    chooses_by_val = config.train.keep_best or config.train.patience
    return dataclasses.replace(
        needs,
        cross_validation=is_probe and not chooses_by_val,
        features=None if dry_run else lambda examples: _features(config, task, start, examples),
        start=start.preprocessing,
        needs_every_image=config.transfer.method == "linear_probe",
    )


def _features(config: ConfigDict, task: Task, start: Classifier, examples: Examples) -> np.ndarray:
    """Returns a vector for each image, which is zero if the image cannot be read.

    The features are cached, and are the very ones that a probe goes on to use.
    """
    fit = preprocessing_for(config, task, examples.reading, start.preprocessing)
    examples = examples.read_with(**fit.reading)
    split = ImageSplit(examples, fit, content_hashes(examples), None, 0.0)
    rows = np.flatnonzero(split.hashes != UNREADABLE)
    if not len(rows):
        return np.zeros((len(split), 1), np.float32)
    readable = split.take(rows)
    fit = normalised(config, readable, start.preprocessing)
    module, arrays = weights.fitted(config, start, fit, as_pretrained=True)
    if task.wrap_backbone or wraps_backbone(module):
        stand_in = copy.copy(task)  # The task has no names yet, and the features need none.
        stand_in.names = ["first", "second"]
        module, arrays = weights.with_new_head(module, arrays, stand_in, fit)
    runner = ImageRunner(module, arrays, fit, inference_runtime(config), config.transfer.precision)
    found = probe.pooled_features(runner, readable)
    every = np.zeros((len(split), found.shape[1]), np.float32)
    every[rows] = found
    return every
