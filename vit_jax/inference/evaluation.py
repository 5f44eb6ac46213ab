"""Scores a loaded image model on labelled data: the run's own, or a source that the user names."""

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from vit_jax import own_code
from vit_jax.config import typed
from vit_jax.config.loading import checked
from vit_jax.data.examples import MAX_SCANNED, UNSPLIT, Examples, Source
from vit_jax.data.image_split import ImageSplit, read_splits
from vit_jax.data.sources import absolute_source, name_of_source
from vit_jax.datasets.groups import effective_size, group_numbers
from vit_jax.datasets.keys import KEYS
from vit_jax.datasets.memory import Matching
from vit_jax.datasets.sources import open_source, usable_options
from vit_jax.datasets.sources.options import NONE, TableOptions
from vit_jax.datasets.splitting import (
    DataOptions,
    Needs,
    require_known_tags,
    split_images,
    without_suggestions,
)
from vit_jax.datasets.stored_splits import restored_splits
from vit_jax.inference import neighbours
from vit_jax.inference.image_runner import pick_outputs
from vit_jax.messages import InputError, say
from vit_jax.pretrained import imagenet
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.mistakes import accuracy_interval, where_it_fails
from vit_jax.workdir.metadata import OUT_OF_FOLD_FILE
from vit_jax.workdir.same_run import require_same_data

if TYPE_CHECKING:
    from vit_jax.inference.classifier import Classifier


@dataclasses.dataclass(frozen=True)
class Found:
    """The data that `find` chose to score, and what is known about it."""

    name: str  # The split to score.
    splits: Source
    needs_check: bool = False  # The run's data was split anew, and may have changed.
    is_own: bool = False  # Whether this is the run's own data, and not a named source.
    as_trained: bool = False  # Whether the user asked for the training images.
    matching: Matching = dataclasses.field(default_factory=Matching)

    @property
    def examples(self) -> Examples:
        return self.splits[self.name]


@dataclasses.dataclass(frozen=True)
class OutOfFold:
    """A probe's output for each training image, from a head that was trained without its fold."""

    hashes: np.ndarray
    outputs: np.ndarray

    def of(self, hashes: np.ndarray) -> np.ndarray:
        order = np.argsort(self.hashes)
        return self.outputs[order[np.searchsorted(self.hashes, hashes, sorter=order)]]


def evaluate(
    model: "Classifier",
    source: Any,
    split: str | None,
    top_k: int,
    skip_unreadable: bool,
    table: dict[str, str] | None = None,
) -> dict[str, Any]:
    found = find(model, source, split, table)
    skip = skip_unreadable or (found.is_own and model.metadata.config["data.skip_unreadable"])
    data = read(model, found.name, found.examples, skip)
    if found.needs_check:
        require_same_data(model.metadata, found.name, data.fingerprint())
    data = data.take(np.flatnonzero(data.labels >= 0))
    if not len(data):
        raise InputError("These images have no labels. Name labelled images, with --data=SOURCE.")
    data, about = without_seen(model, found, data)
    if model.task.names:
        return about | assess(model, data, top_k)[0]
    train = found.splits.get("train") if found.name != "train" else None
    bank = None
    if train:
        bank = read(model, "train", train.take(neighbours.bank_rows(train.labels)), skip)
    return about | _with_groups(_by_neighbours(model, data, bank, top_k), data)


def without_seen(
    model: "Classifier", found: Found, data: ImageSplit
) -> tuple[ImageSplit, dict[str, Any]]:
    """Leaves out the images that the model was trained on, and says what kind of score is left."""
    about: dict[str, Any] = {"split": found.name, "seen_examples": 0}
    if "fold" in data.examples.columns and not found.as_trained:
        return data, about | {"out_of_fold": True}
    columns = {name: x for name, x in data.examples.columns.items() if name != "fold"}
    data = dataclasses.replace(data, examples=dataclasses.replace(data.examples, columns=columns))
    seen = data.is_among(model.seen.all)
    if found.as_trained or (found.is_own and model.metadata.config["data.score_seen"]):
        return data, about | {"trained_on": bool(seen.any())}
    if not found.is_own:  # Training has dealt with the copies and subjects in the run's own splits.
        seen = model.seen.whole.recognises(data.examples, seen, found.matching)
    if seen.all():
        raise InputError(
            f"The model was trained on all {len(data):,} of these images, or on copies of them or "
            "their subjects, so they give no honest score. Name other images, or leave out --data "
            "for the run's own held-out score. To score them anyway, run evaluate with "
            "--split=train."
        )
    if seen.any():
        say(
            f"Leaving out {seen.sum():,} image(s), since the model was trained on them, on copies "
            "of them or on their subjects."
        )
        data = data.take(np.flatnonzero(~seen))
    return data, about | {"seen_examples": int(seen.sum())}


def find(
    model: "Classifier", source: Any, split: str | None, table: dict[str, str] | None = None
) -> Found:
    """Finds the split to score. Where the model has classes, its labels are numbered by them."""
    task = model.task
    config = model.metadata.config
    given = source
    source = name_of_source(given)
    table = dict(table or {})
    require_data_for(table, source)
    matching = Matching()
    needs_check = False
    if source:
        same_subjects = table.pop("same_subjects", "")
        checked("same_subjects", KEYS["data.same_subjects"], same_subjects)
        options = usable_options(given, typed(TableOptions, model.metadata.as_config().data))
        if options.split_column != NONE and config.get("data.source") != absolute_source(source):
            options = dataclasses.replace(options, split_column="")
        if config.get("data.source") != absolute_source(source):  # Its files have other names.
            options = dataclasses.replace(options, images="", masks="")
        options = dataclasses.replace(options, **table)
        matching = Matching(options.group, same_subjects, task.categorical)
        labels = "required" if task.labels == "optional" else task.labels
        splits = open_source(given, labels=labels, table=options)
        if split == "train" and UNSPLIT in splits:
            splits = {"train": splits[UNSPLIT]}
    else:
        splits, needs_check = _own_splits(model, split)
    name = split or next((n for n in ("test", "val", UNSPLIT) if n in splits), "train")
    if name not in splits:
        raise InputError(f"There is no split {name!r}. Choose from {', '.join(splits)}.")
    if not (split or source) and name == "train":
        raise InputError(
            "This run trained on every image, so it has no held-out split. Name other images with "
            "--data=SOURCE, or score the training images with --split=train."
        )
    if source:
        splits[name] = without_suggestions(splits[name])
        if not len(splits[name]):
            raise InputError(
                f"{source} has only suggestions, which are never scored. Label some images "
                "yourself."
            )
    if task.categorical and task.names:
        spelled = imagenet.respelled(list(splits[name].class_names), task.names)
        examples = dataclasses.replace(splits[name], class_names=spelled)
        splits = {name: examples.relabelled(task.names, f"The data ({source or name})")}
    if source and task.labels == "tags" and config.get("data.check_labels", True):
        require_known_tags(splits[name], set(task.names), f"The data ({source})")
    return Found(
        name, splits, needs_check, is_own=not source, as_trained=split == "train", matching=matching
    )


def require_data_for(table: dict[str, str], source: str | None) -> None:
    """Refuses keys for reading a table where none is named. A run's own splits are stored."""
    if table and not source:
        flags = ", ".join(f"--{key.replace('_', '-')}" for key in table)
        raise InputError(
            f"Without --data, the run's own held-out examples are scored as training read them, "
            f"so {flags} would change nothing. Name the table too, with --data=SOURCE."
        )


def _own_splits(model: "Classifier", split: str | None) -> tuple[Source, bool]:
    """Returns the run's own splits, and whether they had to be made anew."""
    metadata = model.metadata
    if not metadata.config.get("data.source"):
        cause = (
            "An export holds no path of its data"
            if metadata.config
            else "This model was not trained here"
        )
        raise InputError(f"{cause}, so name the data with --data=SOURCE.")
    task = model.task
    keys = metadata.as_config().data
    sources = {name: if_allowed(keys[name], model) for name in ("source", "unlabelled")}
    data = usable_options(sources["source"], typed(DataOptions, keys, **sources))
    if stored := restored_splits(model.folder, metadata, data, task.labels, split):
        return stored, False
    data = dataclasses.replace(data, score_test=data.score_test or split == "test")
    was_in_folds = bool(model.folder and (model.folder / OUT_OF_FOLD_FILE).is_file())
    needs = Needs(task.categorical, task.labels, was_in_folds, start=model.preprocessing)
    return split_images(data, needs), True


def if_allowed(source: str, model: "Classifier") -> str:
    """Resolves a stored `FILE.py:name` to a file that the user named, and refuses any other."""
    if not own_code.is_reference(source):
        return source
    file, _, name = source.rpartition(":")
    for given in model.code:
        if os.path.basename(given) == os.path.basename(file):
            return absolute_source(f"{given}:{name}")
    raise InputError(
        f"This run's data went through {file}, and loading never runs code unasked. Give that file "
        f"with --code={file} (from Python, code=)."
    )


def read(model: "Classifier", name: str, examples: Examples, skip_unreadable: bool) -> ImageSplit:
    options: dict[str, Any] = {"skip_unreadable": skip_unreadable, "skip_flag": "--skip-unreadable"}
    return read_splits({name: examples}, model.preprocessing, **options)[name]


def assess(model: "Classifier", data: ImageSplit, top_k: int) -> tuple[dict[str, Any], Any, Any]:
    """Returns what `Classifier.assess` does, with related images counted as groups."""
    scores, outputs, targets = model.assess(data, top_k)
    return _with_groups(scores, data), outputs, targets


def scores_and_details(
    model: "Classifier", data: ImageSplit, top_k: int
) -> tuple[dict[str, Any], Any, Any]:
    """Returns the scores, outputs and targets. A task that scores in batches keeps no arrays."""
    task = model.task
    batches = _outputs(model, data)
    if task.score_in_batches:
        return task.score_split(batches, data), None, None
    outputs = np.concatenate(list(batches))
    with own_code.blamed():
        targets = np.asarray(task.targets([data.label(row) for row in range(len(data))]))
        details = task.details(outputs, targets, data.examples.ids, top_k)
    return task.score_split([outputs], data) | as_plain(details), outputs, targets


def _outputs(model: "Classifier", data: ImageSplit) -> Iterable[np.ndarray]:
    if "fold" not in data.examples.columns:
        return model.runner.batches(pick_outputs, data, "Evaluating")
    precisions = "float32", model.metadata.config["transfer.precision"]
    if not model.out_of_fold or model.is_edited or model.precision not in precisions:
        raise InputError(
            "This probe was trained on every image, so its only score is the stored out-of-fold "
            "one. That score holds only for the finished run, with the same weights, code, "
            "precision and image size. Name other images, with --data."
        )
    return [model.out_of_fold.of(data.hashes)]


def groups_of(data: ImageSplit) -> np.ndarray:
    """Returns each image's group. Related images, such as copies, share one."""
    examples = data.examples
    if "group" in examples.columns:
        return examples.columns["group"]
    is_compared = not examples.curated and len(examples) <= MAX_SCANNED
    return group_numbers(examples)[0] if is_compared else data.hashes


def _with_groups(scores: dict[str, Any], data: ImageSplit) -> dict[str, Any]:
    """Widens the accuracy's interval: a group of related images counts as one piece of evidence."""
    groups = groups_of(data)
    if "accuracy_interval" in scores and "accuracy" in scores:
        scores["accuracy_interval"] = accuracy_interval(scores["accuracy"], effective_size(groups))
    return scores | {"groups": len(np.unique(groups))}


def _by_neighbours(
    model: "Classifier", data: ImageSplit, bank: ImageSplit | None, top_k: int
) -> dict[str, Any]:
    """Scores features by k-NN. Without a bank, each image's neighbours are the other images."""
    names = data.examples.class_names
    if len(names) < 2 or len(data) < 2:
        raise InputError(
            "A model without a head is scored by k-NN, which needs two or more classes. Add images "
            "of another class."
        )
    features = model.runner.cached(data, "Features")
    if bank is None:
        votes = neighbours.votes(None, features, data.labels, len(names))
    else:
        known = model.runner.cached(bank, "Features of train")
        votes = neighbours.votes(features, known, bank.labels, len(names))
    task = Classification(names=list(names))
    scores = task.score_split([votes], data)
    details = where_it_fails(votes, data.labels, names, data.examples.ids, top_k)
    # Votes are not probabilities.
    del scores["loss"], details["calibration_error"], details["reliability"]
    scores["knn_accuracy"] = scores["accuracy"]
    return scores | {"voters": len(bank) if bank else len(data) - 1} | as_plain(details)


def as_plain(tree: Any) -> Any:
    """Replaces arrays by lists and Python's numbers, as JSON takes them."""
    return json.loads(json.dumps(tree, default=lambda array: array.tolist()))
