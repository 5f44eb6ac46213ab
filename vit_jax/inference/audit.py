"""Finds a data set's likely wrong labels, duplicates and outliers. It changes no file."""

import collections
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.config import load_config
from vit_jax.data.examples import UNSPLIT, Examples
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.joining import joined
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.summaries import bit_depth_of
from vit_jax.datasets.copies import components, copy_links, grey, is_crop, links_of
from vit_jax.datasets.groups import group_numbers, groups_in_each_class
from vit_jax.datasets.sources import open_source
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.inference.search import readable
from vit_jax.messages import InputError, listed, say

Finding = dict[str, Any]  # One line of `audit --json`.

FOLDS = 5
# A label is surely wrong if its probability is under this fraction of the best class's,
DOUBT = 0.1
SOME_DOUBT = 0.8  # and is listed as less sure if it is under this fraction.
CROP_DISTANCE = 0.1  # Only images whose features are this near are searched for a crop.
MIN_CROPPED_SIDE = 96
MIN_FOR_OUTLIERS = 20
FAR = 4.0  # An outlier is this many standard deviations further from its neighbours than is usual.


@dataclasses.dataclass(frozen=True)
class Audit:
    images: Examples
    findings: list[Finding]  # By kind, and within a kind the surest first.
    not_checked: dict[str, str]  # For a kind of finding, why its check did not run.
    unreadable: dict[str, str]  # For a path, why it cannot be read.


def audit(source: Any, model: Classifier | str | Path | None = None, **table: str) -> list[Finding]:
    """Audits a source, and returns the findings that `audit --json` prints."""
    found = audit_source(source, model, LoadOptions(), TableOptions(**table))
    for kind, why in found.not_checked.items():
        say(f"The {kind}s were not checked, since {why}.")
    if found.unreadable:
        say(f"These cannot be read:{listed(map(': '.join, found.unreadable.items()))}")
    return found.findings


@dataclasses.dataclass(frozen=True)
class _Images:
    """The readable images of all the splits, with a row for each in every field."""

    examples: Examples
    labels: list[str]  # Empty for an image that has none.
    splits: list[str]
    hashes: np.ndarray
    features: np.ndarray

    def finding(self, row: int, kind: str, score: float, **details: Any) -> Finding:
        found = {"path": self.examples.ids[row], "kind": kind, "score": score, **details}
        found["label"] = self.labels[row]
        if self.splits[row] != UNSPLIT:
            found["split"] = self.splits[row]
        return found


def audit_source(
    source: Any,
    model: Classifier | str | Path | None,
    load_options: LoadOptions,
    table: TableOptions,
) -> Audit:
    splits = open_source(source, labels="optional", table=table)
    model = judge_of(model, load_options)
    is_curated = all(examples.curated for examples in splits.values())
    if not is_curated:
        model = _with_bit_depth(model, joined(splits.values()))
    images, unreadable = _read(model, splits)
    examples = images.examples

    copies = copy_groups(examples, images.features)
    related = copies if is_curated else group_numbers(examples, table.group, images.features)[0]
    groups = components(len(examples), links_of(copies) + links_of(related))
    labelled = np.flatnonzero([bool(label) for label in images.labels])

    not_checked = {}
    outlier_scores = {}
    if len(np.unique(copies)) < MIN_FOR_OUTLIERS:
        not_checked["outlier"] = f"it needs {MIN_FOR_OUTLIERS} different images"
    else:
        outlier_scores = dict(outliers(images.features, copies))

    doubted = []
    obstacle = _why_labels_cannot_be_checked(model, images, labelled, groups)
    if obstacle:
        not_checked["label"] = obstacle
    else:
        found = wrong_labels(images.features[labelled], examples.labels[labelled], groups[labelled])
        doubted = [(int(labelled[n]), better, score, sure) for n, better, score, sure in found]

    wrong = [
        images.finding(row, "label", score, suggestion=examples.class_names[better], sure=sure)
        for row, better, score, sure in doubted
        if row not in outlier_scores  # No other class would suit an outlier either.
    ]
    duplicates = _duplicates(images, copies, {row for row, *_ in doubted})
    unusual = [images.finding(row, "outlier", score) for row, score in outlier_scores.items()]
    findings = _ranked(wrong) + _ranked(duplicates) + _ranked(unusual)
    return Audit(examples, findings, not_checked, unreadable)


def _with_bit_depth(model: Classifier, examples: Examples) -> Classifier:
    """Returns a model that reads 16-bit files at the depth that these images use."""
    if model.preprocessing.values:  # A model of other channels than RGB takes them unscaled.
        return model
    depth = bit_depth_of(examples)
    if not depth:
        return model
    preprocessing = model.preprocessing
    model = dataclasses.replace(model)
    model.preprocessing = dataclasses.replace(
        preprocessing, bit_depth=max(depth, preprocessing.bit_depth)
    )
    return model


def _read(model: Classifier, splits: dict[str, Examples]) -> tuple[_Images, dict[str, str]]:
    """Returns the readable images, with `train` first, and why each of the others is not."""
    parts: list[ImageSplit] = []
    split_names: list[str] = []
    unreadable: dict[str, str] = {}
    for name in sorted(splits, key=lambda split: split != "train"):
        part, problems = readable(model, splits[name])
        parts.append(part)
        split_names += [name] * len(part)
        unreadable |= problems
    if not split_names:
        raise InputError(f"No image can be read:{listed(map(': '.join, unreadable.items()))}")
    examples = joined(part.examples for part in parts)
    hashes = np.concatenate([part.hashes for part in parts])
    whole = ImageSplit(examples, model.preprocessing, hashes, None, 0.0)
    features = model.runner.cached(whole, "Features")
    labels = [examples.label(row) for row in range(len(examples))]
    return _Images(examples, labels, split_names, hashes, features), unreadable


def _why_labels_cannot_be_checked(
    model: Classifier, images: _Images, labelled: np.ndarray, groups: np.ndarray
) -> str:
    """Returns the reason, or "" if the labels of the `labelled` rows can be checked."""
    labels = [images.labels[row] for row in labelled]
    if not labels:
        return "the images have no labels"
    if any(";" in label or "|" in label for label in labels):
        return "some images have several labels"
    distinct_pairs = set(zip(labels, groups[labelled], strict=True))
    groups_in_class = collections.Counter(label for label, _ in distinct_pairs)
    if len(groups_in_class) < 2 or max(groups_in_class.values()) < FOLDS:
        return f"it needs two classes, and {FOLDS} unrelated images in one"
    if model.class_names and np.isin(images.hashes[labelled], model.seen.body.hashes).mean() > 0.5:
        return "this model was trained on them, and would defend them. Leave out --model"
    return ""


def _duplicates(images: _Images, copies: np.ndarray, doubted: set[int]) -> list[Finding]:
    """Returns a finding for each image in a group of copies, except the one to keep."""
    features = unit(images.features)
    whole_images = images.examples.read_with(side=0)
    findings = []
    for group in np.flatnonzero(np.bincount(copies) > 1):
        rows = np.flatnonzero(copies == group).tolist()
        sizes = {row: list(whole_images.read(whole_images.ids[row]).size) for row in rows}
        kept = _best_copy(images.labels, sizes, doubted)
        findings += [
            images.finding(
                row,
                "duplicate",
                float(features[row] @ features[kept]),
                size=sizes[row],
                same_as=images.examples.ids[kept],
                other_label=images.labels[kept],
                other_size=sizes[kept],
                across_splits=images.splits[row] != images.splits[kept],
            )
            for row in rows
            if row != kept
        ]
    return findings


def _best_copy(labels: list[str], sizes: dict[int, list[int]], doubted: set[int]) -> int:
    """Returns which of the rows in `sizes` to keep: a rightly labelled one, then the largest."""
    labels_differ = len({labels[row] for row in sizes}) > 1

    def merit(row: int) -> tuple[bool, bool, int, int]:
        seems_wrong = labels_differ and row in doubted
        width, height = sizes[row]
        return not seems_wrong, bool(labels[row]), width * height, -row

    return max(sizes, key=merit)


def _ranked(findings: list[Finding]) -> list[Finding]:
    """Sorts findings: copies across splits and sure labels first, and then by their scores."""

    def position(finding: Finding) -> tuple[bool, bool, float]:
        return not finding.get("across_splits"), not finding.get("sure"), -finding["score"]

    return sorted(findings, key=position)


def judge_of(
    model: Classifier | str | Path | None, load_options: LoadOptions, purpose: str = "audit"
) -> Classifier:
    """Loads the model whose features are used: by default `linear_probe`'s, to share its cache."""
    if model is None:
        probe = load_config("linear_probe")
        model = load_classifier(probe.init_from, load_options, purpose, probe.data.image_size)
        whole = {"resize": probe.data.resize, "crop_fraction": 1.0}
        model.preprocessing = dataclasses.replace(model.preprocessing, **whole)
        return model
    return model if isinstance(model, Classifier) else load_classifier(model, load_options, purpose)


# What looks wrong in a data set, as plain functions of its features. Each finding names a row.


def copy_groups(images: Examples, features: np.ndarray) -> np.ndarray:
    """Numbers the groups of copies. Features only propose crops, and the pixels decide."""
    links = copy_links(images)
    groups = components(len(images), links)
    if len(images) < 2:
        return groups
    cosines, neighbours = nearest(None, unit(features), 10)
    distances = 1 - cosines
    closest = neighbours[:, 0]
    stands_out = distances[:, 0] < np.minimum(CROP_DISTANCE, distances[:, -1] / 3)
    rows = np.flatnonzero(stands_out & (groups != groups[closest]))
    pairs = zip(rows.tolist(), closest[rows].tolist(), strict=True)
    for row, other_row in sorted({(min(pair), max(pair)) for pair in pairs}):
        one = grey(images, row)
        other = grey(images, other_row)
        is_large_enough = min(*one.size, *other.size) >= MIN_CROPPED_SIDE
        if is_large_enough and (is_crop(one, other) or is_crop(other, one)):
            links.append((row, other_row))
    return components(len(images), links)


def wrong_labels(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> list[tuple[int, int, float, bool]]:
    """Returns (row, a better label, its probability less the given one's, whether that is sure).

    Each image is judged by a linear classifier that saw neither it nor a related image.
    A second round leaves out what the first doubted, and so learns from cleaner labels.
    """
    from sklearn.model_selection import StratifiedGroupKFold
    from threadpoolctl import threadpool_limits

    classes, labels = np.unique(labels, return_inverse=True)
    # A class needs a few unrelated images before any of them can be judged by the others.
    can_be_judged = groups_in_each_class(labels, groups)[labels] >= FOLDS
    inputs = unit(features - features.mean(axis=0))
    doubted = np.zeros(len(labels), bool)
    # The products are small, and on a busy machine BLAS threads spin as they wait for each other.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
        folds = list(splitter.split(inputs, labels, groups))
        for _ in range(2):
            probabilities = _out_of_fold(inputs, labels, folds, left_out=doubted)
            given = probabilities[np.arange(len(labels)), labels]
            best = probabilities.max(axis=1)
            doubted = (given < 3 * DOUBT * best) & can_be_judged
    better = classes[probabilities.argmax(axis=1)]
    is_sure = given < DOUBT * best
    return [
        (row, int(better[row]), float(best[row] - given[row]), bool(is_sure[row]))
        for row in np.flatnonzero((given < SOME_DOUBT * best) & can_be_judged).tolist()
    ]


def _out_of_fold(
    inputs: np.ndarray,
    labels: np.ndarray,
    folds: list[tuple[np.ndarray, np.ndarray]],
    left_out: np.ndarray,
) -> np.ndarray:
    """Returns each row's probabilities, from a classifier that was trained on the other folds."""
    from sklearn.linear_model import LogisticRegression

    probabilities = np.zeros((len(labels), labels.max() + 1))
    for train, held_out in folds:
        train = train[~left_out[train]]
        if len(set(labels[train])) < 2 or not len(held_out):
            continue
        classifier = LogisticRegression(C=10, class_weight="balanced", max_iter=300)
        classifier.fit(inputs[train], labels[train])
        cells = np.ix_(held_out, classifier.classes_)
        probabilities[cells] = classifier.predict_proba(inputs[held_out])
    return probabilities


def outliers(features: np.ndarray, groups: np.ndarray) -> list[tuple[int, float]]:
    """Returns (row, score) for images that are unusually far from their nearest neighbours."""
    _, first_rows, group_of = np.unique(groups, return_index=True, return_inverse=True)
    cosines, _ = nearest(None, unit(features[first_rows]), 5)
    distances = 1 - cosines.mean(axis=1)
    usual = np.median(distances)
    # 1.4826 times the median absolute deviation estimates the standard deviation.
    deviation = max(1.4826 * np.median(np.abs(distances - usual)), 1e-3)
    scores = ((distances - usual) / deviation)[group_of]
    return [(row, float(scores[row])) for row in np.flatnonzero(scores > FAR).tolist()]
