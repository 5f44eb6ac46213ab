"""Scores a loaded image model on labelled data: the run's own, or a source that the user names."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from vit_jax import own_code
from vit_jax.config import typed
from vit_jax.data.examples import UNSPLIT, Examples, Source
from vit_jax.data.image_split import ImageSplit, read_splits
from vit_jax.data.sources import open_source
from vit_jax.data.splitting import DataOptions, split_images
from vit_jax.inference.image_runner import pick_outputs
from vit_jax.messages import InputError
from vit_jax.pretrained import imagenet
from vit_jax.tasks import Task, neighbours
from vit_jax.tasks.classification import where_it_fails
from vit_jax.tasks.task import as_plain
from vit_jax.workdir.splits import restored_splits

if TYPE_CHECKING:
    from vit_jax.inference.classifier import Classifier


@dataclasses.dataclass(frozen=True)
class Found:
    name: str  # Of the split to score.
    splits: Source
    needs_check: bool = False  # The run's data was split anew, and may have changed.

    @property
    def examples(self) -> Examples:
        return self.splits[self.name]


def evaluate(
    model: "Classifier", source: str, split: str | None, top_k: int, skip_unreadable: bool
) -> dict[str, Any]:
    found = find(model, source, split)
    skip = skip_unreadable or (not source and model.metadata.config["data.skip_unreadable"])
    data = read(model, found.name, found.examples, skip)
    if found.needs_check:
        model.metadata.require_same_data(found.name, data.fingerprint())
    if not len(data := data.take(np.flatnonzero(data.labels >= 0))):
        raise InputError("These images have no labels. Name some that do, with --data=SOURCE.")
    if model.task.names:
        return {"split": found.name} | assess(model, data, top_k)[0]
    train = found.splits.get("train") if found.name != "train" else None
    bank = (
        read(model, "train", train.take(neighbours.bank_rows(train.labels)), skip)
        if train
        else None
    )
    return {"split": found.name} | _by_neighbours(model, data, bank, top_k)


def find(model: "Classifier", source: str, split: str | None) -> Found:
    """Finds the split to score. Where the model has classes, its labels are numbered by them."""
    task, needs_check = model.task, False
    if source:
        splits = open_source(source, labels=task.labels.replace("optional", "required"))
    else:
        splits, needs_check = _own_splits(model, split)
    name = split or next((n for n in ("test", "val", UNSPLIT) if n in splits), "train")
    if name not in splits:
        raise InputError(f"There is no split {name!r}. Choose from {', '.join(splits)}.")
    if not (split or source or model.metadata.config["data.hold_out"]) and name == "train":
        raise InputError(
            "This run trained on every image. Name others with --data=SOURCE, or score those all "
            "the same with --split=train."
        )
    if task.categorical and task.names:
        spelled = imagenet.respelled(list(splits[name].class_names), task.names)
        examples = dataclasses.replace(splits[name], class_names=spelled)
        splits = {name: examples.relabelled(task.names, f"The data ({source or name})")}
    return Found(name, splits, needs_check)


def _own_splits(model: "Classifier", split: str | None) -> tuple[Source, bool]:
    metadata = model.metadata
    if not metadata.config.get("data.source"):
        cause = (
            "An export holds no path of its data"
            if metadata.config
            else "This model was not trained here"
        )
        raise InputError(f"{cause}, so name the data with --data=SOURCE.")
    data = typed(DataOptions, metadata.as_config().data)
    if stored := restored_splits(model.folder, metadata, data, split):
        return stored, False
    data = dataclasses.replace(data, score_test=data.score_test or split == "test")
    return split_images(data, model.task.categorical, model.task.labels), True


def read(model: "Classifier", name: str, examples: Examples, skip_unreadable: bool) -> ImageSplit:
    options: dict[str, Any] = {"skip_unreadable": skip_unreadable, "skip_flag": "--skip-unreadable"}
    return read_splits({name: examples}, model.preprocessing, **options)[name]


def assess(model: "Classifier", data: ImageSplit, top_k: int) -> tuple[dict[str, Any], Any, Any]:
    """The scores and details, then the outputs and targets if the details needed them whole."""
    task, batches = model.task, model.runner.batches(pick_outputs, data, "Evaluating")
    if type(task).details is Task.details:
        return task.score_split(batches, data), None, None
    outputs = np.concatenate(list(batches))
    with own_code.blamed():
        targets = np.asarray(task.targets([data.label(row) for row in range(len(data))]))
        details = task.details(outputs, targets, data.examples.ids, top_k)
    return task.score_split([outputs], data) | as_plain(details), outputs, targets


def _by_neighbours(
    model: "Classifier", data: ImageSplit, bank: ImageSplit | None, top_k: int
) -> dict[str, Any]:
    """With no training split as the k-NN bank, each image is judged by the others."""
    names = data.examples.class_names
    if len(names) < 2 or len(data) < 2:
        raise InputError("A model without a head is scored on two or more classes. Add some.")
    features = model.runner.cached(data, "Features")
    if bank is None:
        votes = neighbours.votes(None, features, data.labels, len(names))
    else:
        known = model.runner.cached(bank, "Features of train")
        votes = neighbours.votes(features, known, bank.labels, len(names))
    accuracy = float((votes.argmax(axis=-1) == data.labels).mean())
    details = where_it_fails(votes, data.labels, names, data.examples.ids, top_k)
    del details["calibration_error"], details["reliability"]  # Votes are not probabilities.
    scores = {"accuracy": accuracy, "knn_accuracy": accuracy, "examples": len(data)}
    return scores | {"voters": len(bank) if bank else len(data) - 1} | as_plain(details)
