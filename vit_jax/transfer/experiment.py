"""The builder of a run that starts from `init_from`, or that learns from a `teacher`.

A run from `init_from` is one of four: a probe that the solver fits, a probe whose head the loop
trains, fine-tuning beside a probe, or plain fine-tuning.
"""

import dataclasses
import functools
from typing import Any

from ml_collections import ConfigDict

from vit_jax.cache import checksum
from vit_jax.config.keys import flatten, nest
from vit_jax.datasets.dataset import ImageData, load_images
from vit_jax.datasets.memory import Memory
from vit_jax.datasets.seen import Seen
from vit_jax.datasets.splitting import MIN_GROUPS_TO_TUNE, MIN_VAL_GROUPS, Needs
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.messages import InputError, say
from vit_jax.models.wrapped import wraps_backbone
from vit_jax.tasks.task import Task
from vit_jax.training.build import image_experiment, new_model
from vit_jax.training.experiment import Experiment, Inputs
from vit_jax.training.logs import Logs
from vit_jax.transfer import finetuning
from vit_jax.transfer.calibration import ApplyThresholds
from vit_jax.transfer.config import SOLVED_TASKS, architecture_changes, probe_config
from vit_jax.transfer.distillation import with_teacher
from vit_jax.transfer.familiarity import FitFamiliarity
from vit_jax.transfer.frozen import FrozenStart
from vit_jax.transfer.pretrained_model import PretrainedModel, pretrained_model
from vit_jax.transfer.probe_run import ProbeRun
from vit_jax.transfer.start_scores import ScoreStart
from vit_jax.transfer.trained_head import on_features


def build(config: ConfigDict, task: Task, inputs: Inputs, aspect: float = 0.0) -> Any:
    """With an `aspect`, the images have so many columns for each row, at the same area."""
    options = LoadOptions(inputs.permissions.files, inputs.permissions.allow_changed_code)
    teacher = load_classifier(config.teacher, options, "teacher") if config.teacher else None
    start = _load_start(config, inputs, aspect) if config.init_from else None
    frozen = FrozenStart(config, task, start) if start else None
    is_probe = config.transfer.method == "linear_probe"
    has_solver = bool(frozen and _wants_solver(config, task) and frozen.has_plain_head())

    needs = _needs(config, task, frozen, teacher, has_solver)
    if inputs.dry_run:
        needs = dataclasses.replace(needs, features=None)
    data = load_images(config, task, inputs.workdir, inputs.data, needs)
    if teacher:
        data = dataclasses.replace(data, seen_by_others=teacher.seen.whole)

    if not frozen:
        model = new_model(config, task, data, inputs.module)
        experiment = image_experiment(config, task, inputs, data, model)
    elif is_probe and has_solver:
        return _probe_run(frozen, data)
    elif is_probe:
        experiment = _trained_head(inputs, data, frozen)
    elif has_solver and not data.large_split:  # A probe would read every image first.
        return _beside_probe(inputs, data, frozen)
    else:
        experiment = _plain(inputs, data, frozen)
    return with_teacher(experiment, teacher) if teacher else experiment


def _load_start(config: ConfigDict, inputs: Inputs, aspect: float = 0.0) -> Classifier:
    permissions = inputs.permissions
    if config.transfer.image_size and len(set(config.data.image_size)) == 1:
        aspect = aspect or 1.0  # A recipe's size is rounded to whole patches. The user's is not.
    options = LoadOptions(permissions.files, permissions.allow_changed_code, aspect=aspect)
    return load_classifier(config.init_from, options, "init_from", config.data.image_size).merged()


def _wants_solver(config: ConfigDict, task: Task) -> bool:
    """Says whether the run is a probe that the solver fits, or has such a probe beside it."""
    if config.transfer.method == "linear_probe":
        return config.task in SOLVED_TASKS
    return (
        config.transfer.from_probe
        and (config.task in SOLVED_TASKS or task.fits_on_features)
        and task.labels in ("required", "tags")
        and not config.teacher
        and not config.data.labelled  # A val split would need more labels than that allows.
        and not architecture_changes(config)  # A changed model would give other features.
    )


def _needs(
    config: ConfigDict,
    task: Task,
    frozen: FrozenStart | None,
    teacher: Classifier | None,
    has_solver: bool,
) -> Needs:
    """Tells the splitting what the models have seen, and lends it the start's features."""
    seen = Memory()
    if frozen and not config.data.score_seen:
        seen |= frozen.start.seen.body  # What only its head has seen is no bar: that is new.
    if teacher and not config.data.score_seen:
        seen |= teacher.seen.whole
    needs = Needs(task.categorical, task.labels, seen=seen)
    if not frozen:
        return needs
    is_probe = config.transfer.method == "linear_probe"
    return dataclasses.replace(
        needs,
        cross_validation=has_solver and is_probe,
        val=has_solver and not is_probe,
        features=frozen.vectors,
        start=frozen.start.preprocessing,
        needs_every_image=is_probe,
    )


def _probe_run(frozen: FrozenStart, data: ImageData) -> ProbeRun:
    start = frozen.start
    data = dataclasses.replace(data, seen_before=Seen(start.seen.body), only_head_learns=True)
    features = frozen.features(data.preprocessing)
    return ProbeRun(frozen.config, frozen.task, data, features, _fingerprints(start))


def _trained_head(inputs: Inputs, data: ImageData, frozen: FrozenStart) -> Experiment:
    config = frozen.config
    task = frozen.task
    if config.transfer.features != "last":
        raise InputError(
            f"transfer.features={config.transfer.features} is for classes, tags and numbers, with "
            "a head that has a bias. Use --config=linear_probe."
        )
    model = pretrained_model(config, task, data, frozen.start, may_keep_head=False)
    data = dataclasses.replace(data, seen_before=model.seen, only_head_learns=True)
    experiment = on_features(config, task, inputs, data, model)
    if task.thresholds and not wraps_backbone(model.module):
        experiment = experiment.with_callback(ApplyThresholds)
    return _from_start(experiment, frozen.start)


def _plain(inputs: Inputs, data: ImageData, frozen: FrozenStart) -> Experiment:
    config = frozen.config
    may_keep_head = not config.transfer.new_head
    model = pretrained_model(config, frozen.task, data, frozen.start, may_keep_head=may_keep_head)
    experiment = _fine_tuning(inputs, data, frozen, model, flip="none")
    if model.is_usable:
        experiment = dataclasses.replace(experiment, callbacks=(ScoreStart, *experiment.callbacks))
    return _from_start(experiment, frozen.start)


def _beside_probe(inputs: Inputs, data: ImageData, frozen: FrozenStart) -> Experiment | ProbeRun:
    config = frozen.config
    of_probe = probe_config(config)
    start = frozen.start
    if of_probe.data.image_size != config.data.image_size:
        start = _load_start(of_probe, inputs)
    # The copy shares the features that have been computed so far.
    for_probe = dataclasses.replace(frozen, config=of_probe, start=start)
    probe = _probe_run(for_probe, _resized(data, start.preprocessing.size))
    if data.is_too_small_to_tune:
        say(
            "There are too few images to fine-tune, so this run fits a probe, as --config=classify "
            f"does. Fine-tuning needs {MIN_VAL_GROUPS} unrelated images in val, or "
            f"{MIN_GROUPS_TO_TUNE} to hold them out of. To fine-tune all the same, add "
            "--config.transfer.from_probe=false."
        )
        return probe

    probe = probe.with_callback(Logs)
    findings = finetuning.stored_findings(inputs.workdir)
    if not findings and not inputs.dry_run:
        findings = finetuning.find(probe, try_flips=config.augment.flip == "auto")
    findings = findings or finetuning.Findings()
    may_choose = config.transfer.choose_blocks and not config.transfer.freeze_blocks
    model = pretrained_model(
        config,
        frozen.task,
        data,
        frozen.start,
        may_keep_head=False,
        blocks=findings.blocks if may_choose else "all",
    )
    # The test split is scored at the end, by whichever model wins.
    model = dataclasses.replace(model, scores_test=False)
    experiment = _fine_tuning(inputs, data, frozen, model, findings.flip)
    experiment = experiment.with_callback(
        functools.partial(finetuning.BesideProbe, probe, findings)
    )
    return _from_start(experiment, frozen.start)


def _fine_tuning(
    inputs: Inputs, data: ImageData, frozen: FrozenStart, model: PretrainedModel, flip: str
) -> Experiment:
    """Returns the experiment that trains this model. `flip` stands in for `augment.flip=auto`."""
    config = frozen.config
    with_flip = config
    if config.augment.flip == "auto":
        with_flip = nest(flatten(config) | {"augment.flip": flip})
    data = dataclasses.replace(data, seen_before=model.seen)
    experiment = image_experiment(with_flip, frozen.task, inputs, data, model)
    return dataclasses.replace(experiment, config=config)


def _from_start(experiment: Experiment, start: Classifier) -> Experiment:
    experiment = experiment.with_callback(FitFamiliarity)
    return dataclasses.replace(experiment, fingerprints=_fingerprints(start))


def _fingerprints(start: Classifier) -> dict[str, str]:
    return {"init_from's weights": checksum(dict(start.weights))[:16]}


def _resized(data: ImageData, size: tuple[int, int]) -> ImageData:
    """Returns the same splits at another image size. They are decoded as they are needed."""
    fit = dataclasses.replace(data.preprocessing, size=size)
    if fit == data.preprocessing:
        return data
    splits = {
        name: dataclasses.replace(split, preprocessing=fit, array=None)
        for name, split in data.splits.items()
    }
    before, after = (f"of {x.size[0]}x{x.size[1]}" for x in (data.preprocessing, fit))
    description = data.description.replace(before, after)
    return dataclasses.replace(data, splits=splits, preprocessing=fit, description=description)
