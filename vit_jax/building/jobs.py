"""From a config to a job: its task, its data and its model, with every check that is quick."""

import dataclasses
import inspect
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from vit_jax import own_code
from vit_jax.building.combinations import changed
from vit_jax.building.starts import FromScratch, Pretrained
from vit_jax.cache import checksum, digest
from vit_jax.config import typed
from vit_jax.config.defaults import flatten
from vit_jax.data.images.augment import Augmentation
from vit_jax.data.images.choosing import experiment_splits
from vit_jax.data.images.examples import Source
from vit_jax.data.images.splits import ImageData, read_splits, warn_of_leaks
from vit_jax.inference.classifier import Classifier, require_head, task_of
from vit_jax.inference.loader import load_classifier
from vit_jax.inference.own_modules import attributes_of, spec_of
from vit_jax.inference.witness import Trust
from vit_jax.jobs.few_labels import FewLabelsJob
from vit_jax.jobs.images import ImageJob
from vit_jax.jobs.job import Job, JobOptions, in_precision
from vit_jax.jobs.pretraining import PretrainingJob
from vit_jax.jobs.probe import ProbeJob
from vit_jax.messages import InputError, listed, say
from vit_jax.models import Transformer
from vit_jax.tasks import IMAGE_TASKS, Task
from vit_jax.tasks.distillation import Distillation
from vit_jax.workdir.metadata import Metadata


def build_job(config: ConfigDict, module: nn.Module | None, trust: Trust) -> Job:
    return _text_job(config) if config.task == "translation" else _image_job(config, module, trust)


def _text_job(config: ConfigDict) -> Job:
    from vit_jax.data.text.parallel_text import encode_pairs, experiment_pairs
    from vit_jax.data.text.parallel_text import warn_of_leaks as warn_of_shared_sentences
    from vit_jax.data.text.tokenizer import Tokenizer
    from vit_jax.jobs.text import TextJob

    data, text = config.data, experiment_pairs(config.data, config.rules)
    warn_of_shared_sentences(text)
    both_sides = text["train"].sources + text["train"].targets
    tokenizer = Tokenizer.learn(both_sides, data.vocab_size, data.max_length, config.rules)
    splits = {
        name: encode_pairs(pairs, tokenizer, skip_too_long=data.skip_too_long)
        for name, pairs in text.items()
    }
    module = Transformer(tokenizer.vocab_size, **config.model.to_dict())
    options = typed(JobOptions, config.train, seed=config.seed)
    smoothing, penalty = config.train.label_smoothing, config.decode.length_penalty
    job = TextJob(module, tokenizer, splits, options, smoothing, penalty)
    inputs = {f"{name} data": pairs.fingerprint() for name, pairs in splits.items()}
    job.metadata = Metadata(
        "translation", spec_of(module), dataclasses.asdict(tokenizer), [], flatten(config), inputs
    )
    return job


def _image_job(config: ConfigDict, module: nn.Module | None, trust: Trust) -> Job:
    task = _task(config)
    source = experiment_splits(config.data, task.categorical, config.rules, task.labels)
    _study(task, source)
    teacher = load_classifier(config.teacher, trust, "teacher") if config.teacher else None
    pretrained = Pretrained(config, task.names, trust) if config.init_from else None
    start = pretrained or FromScratch(config, len(task.names), module)
    options: dict[str, Any] = {"skip_unreadable": config.data.skip_unreadable}
    splits = read_splits(source.splits, start.geometry, stream=config.runtime.stream, **options)
    warn_of_leaks(splits)
    if pretrained:
        pretrained.warn_of_changes(config.data, splits)

    probe = config.transfer.method == "linear_probe"
    skip = config.runtime.fast_layers and getattr(start.module, "skip_unread", True)
    partly = FewLabelsJob if task.labels == "optional" else ImageJob
    job = (ProbeJob if probe else partly if task.names else PretrainingJob)(
        _taught(task, teacher, config) if teacher else task,
        ImageData(source.class_names, splits),
        start,
        typed(Augmentation, config.augment),
        typed(
            JobOptions,
            config.train,
            config.augment,
            config.data,
            seed=config.seed,
            skip_unread=skip or probe,
            feature_precision=config.transfer.precision,
        ),
    )
    inputs = {f"{name} data": split.fingerprint() for name, split in splits.items()}
    inputs |= start.fingerprints
    if task.names and not task.categorical:
        inputs["labels"] = digest(source.class_names)[:16]
    if teacher:
        job.loss_inputs = teacher.variables
        inputs["teacher's weights"] = checksum(teacher.weights)[:16]
    own = own_code.name_of(type(task)) if own_code.is_reference(config.task) else None
    job.metadata = Metadata(
        own or config.task,
        spec_of(job.module),
        dataclasses.asdict(job.preprocessing),
        task.names,
        flatten(config),
        inputs,
        task_attributes=attributes_of(task) if own or "loss" in config else {},
        objective={"score": task.main_score, "maximize": task.maximize},
    )
    return job


def _task(config: ConfigDict) -> Task:
    cls = IMAGE_TASKS.get(config.task) or own_code.find(config.task)
    if inspect.isabstract(cls):
        raise InputError(
            f"task={config.task} must define {', '.join(sorted(cls.__abstractmethods__))}."
        )
    for name in (n for n, x in vars(Task).items() if inspect.isfunction(x) and n[0] != "_"):
        wanted = inspect.signature(getattr(Task, name)).parameters
        try:
            inspect.signature(getattr(cls(), name)).bind(*list(wanted)[1:])
        except TypeError as error:
            raise InputError(f"{config.task} needs {name}({', '.join(wanted)}): {error}.") from None
    settings = config.loss.to_dict() if "loss" in config else {}
    if hasattr(cls, "label_smoothing"):
        settings["label_smoothing"] = config.train.label_smoothing
    elif config.train.label_smoothing:
        say("Note: your task has no use for the config's train.label_smoothing.")
    if config.data.balance_classes and not cls.categorical:
        raise InputError("data.balance_classes needs a task whose labels are classes.")
    if cls.labels != "optional" and config.data.unlabelled:
        raise InputError("data.unlabelled is for --config=semi_supervised, simclr or mae.")
    mixing = ("augment.mixup", "augment.cutmix", "data.balance", "transfer.method")
    if cls.labels == "optional" and (unfit := changed(config, *mixing)):
        raise InputError(f"{', '.join(unfit)} needs a label for every picture. Leave it out.")
    return cls(**settings)


def _study(task: Task, source: Source) -> None:
    """Also turns every label into a target, so that a bad one stops the run before it starts."""
    name, texts = type(task).__name__, source.class_names
    if task.categorical:
        task.names = texts
    with own_code.blamed():
        task.study([texts[label] for label in source.splits["train"].labelled().labels])
        if not isinstance(getattr(task, "names", None), list | tuple):
            raise InputError(
                f"{name}.study must set self.names, a list with a name for each output."
            )
        task.names = [str(output) for output in task.names]
        for some in (texts[start : start + 1024] for start in range(0, len(texts), 1024)):
            targets = np.asarray(task.targets(some))
            if targets.shape[:1] != (len(some),) or targets.dtype.kind not in "biuf":
                raise InputError(f"{name}.targets must give numbers, with a row for each label.")
            finite = np.isfinite(targets).reshape(len(some), -1).all(axis=1)
            if bad := [label for label, good in zip(some, finite, strict=True) if not good]:
                raise InputError(f"{name}.targets is not finite for the labels:{listed(bad)}")


def _taught(task: Task, teacher: Classifier, config: ConfigDict) -> Distillation:
    require_head(teacher)
    if not task_of(teacher).categorical:
        raise InputError(
            f"teacher={config.teacher} must give each picture one class, and does not."
        )
    if only := [
        f"{name} ({'data' if name in task.names else 'teacher'})"
        for name in sorted(set(teacher.class_names) ^ set(task.names))
    ]:
        raise InputError(
            f"teacher={config.teacher} must have the same classes as the data. Only one of the "
            f"two has:{listed(only, 10)}\nTrain the teacher on this data first."
        )
    order, own = np.array([teacher.class_names.index(n) for n in task.names]), teacher.preprocessing
    precision = config.train.precision

    def logits(variables: Any, pixels: jax.Array) -> jax.Array:
        """At the teacher's own resolution and normalisation, in the student's order of classes."""
        method = "bicubic" if own.interpolation == "bicubic" else "bilinear"
        images = own.normalize(jax.image.resize(pixels, (len(pixels), *own.size, 3), method))
        params, images = in_precision((variables["params"], images), precision)
        found: Any = teacher.module.apply(variables | {"params": params}, images, train=False)
        return found[:, order]

    return Distillation(**vars(task), **config.distill.to_dict(), teacher=logits)
