"""Finds a data set's likely wrong labels, duplicates and outliers. It changes no file."""

import collections
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits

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
from vit_jax.inference.loader import LoadOptions
from vit_jax.inference.search import readable
from vit_jax.labelling.judge import DEFAULT_OPTIONS, JudgedFeatures, judge_of
from vit_jax.messages import InputError, listed, say
from vit_jax.transfer.solver import solve

Finding = dict[str, Any]  # One line of `audit --json`.

MIN_IN_CLASS = 5  # A class needs so many unrelated images before the others can judge one of them.
# A label is judged by its probability, as a fraction of the best class's.
SURELY_WRONG = 0.03
DOUBTED = 0.1  # Such a label hardly counts in the second round.
PERHAPS_WRONG = 0.6
DOUBTED_WEIGHT = 0.01
CROP_DISTANCE = 0.1  # Only images whose features are this near are searched for a crop.
MIN_CROPPED_SIDE = 96
MIN_FOR_OUTLIERS = 20
FAR = 4.0  # An outlier is this many standard deviations further from its neighbours than is usual,
UNLIKE = 1 / 3  # or its cosine to them is under this fraction of the usual one.


@dataclasses.dataclass(frozen=True)
class Audit:
    images: Examples
    findings: list[Finding]  # By kind, and within a kind the surest first.
    not_checked: dict[str, str]  # For a kind of finding, why its check did not run.
    unreadable: dict[str, str]  # For a path, why it cannot be read.
    precision: str  # The precision that the features were computed in.


def audit(source: Any, model: Classifier | str | Path | None = None, **table: str) -> list[Finding]:
    """Returns the likely wrong labels, duplicates and outliers, as `audit --json` prints them.

    `source` is anything that `train` takes as `data`. `model` is a MODEL or what `load` returned,
    and by default DINOv2-S. `table` takes the keys for reading a table, such as `label_column`.
    """
    found = audit_source(source, model, DEFAULT_OPTIONS, TableOptions(**table))
    for kind, why in found.not_checked.items():
        say(f"The {kind}s were not checked, since {why}.")
    if found.unreadable:
        say(f"These images cannot be read:{listed(map(': '.join, found.unreadable.items()))}")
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
    refuted = {row: examples.class_names[better] for row, better, _, sure in doubted if sure}
    duplicates = _duplicates(images, copies, refuted)
    unusual = [images.finding(row, "outlier", score) for row, score in outlier_scores.items()]
    findings = _ranked(wrong) + _ranked(duplicates) + _ranked(unusual)
    return Audit(examples, findings, not_checked, unreadable, model.precision)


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
    features = JudgedFeatures(model, len(whole)).of(whole, "Features")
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
    if len(groups_in_class) < 2 or max(groups_in_class.values()) < MIN_IN_CLASS:
        return f"it needs two classes, and {MIN_IN_CLASS} unrelated images in one"
    if model.class_names and np.isin(images.hashes[labelled], model.seen.body.hashes).mean() > 0.5:
        return (
            "this model was trained on these labels, and would agree even with wrong ones. Leave "
            "out --model"
        )
    return ""


def _duplicates(images: _Images, copies: np.ndarray, refuted: dict[int, str]) -> list[Finding]:
    """Returns a finding for each image in a group of copies, except the one to keep.

    `refuted` has the better label for each row whose own is surely wrong.
    """
    features = unit(images.features)
    whole_images = images.examples.read_with(side=0)
    findings = []
    for group in np.flatnonzero(np.bincount(copies) > 1):
        rows = np.flatnonzero(copies == group).tolist()
        sizes = {row: list(whole_images.read(whole_images.ids[row]).size) for row in rows}
        right_label = _right_label(images.labels, rows, refuted)
        kept = _best_copy(images.labels, sizes, right_label)
        findings += [
            images.finding(
                row,
                "duplicate",
                float(features[row] @ features[kept]),
                size=sizes[row],
                same_as=images.examples.ids[kept],
                other_label=images.labels[kept],
                unclear=right_label is None and images.labels[row] not in ("", images.labels[kept]),
                other_size=sizes[kept],
                across_splits=images.splits[row] != images.splits[kept],
            )
            for row in rows
            if row != kept
        ]
    return findings


def _right_label(labels: list[str], rows: list[int], refuted: dict[int, str]) -> str | None:
    """Returns the label of copies, or None if theirs differ and the audit cannot tell.

    A label is right only if each of the others is surely wrong in its favour.
    """
    labelled = [row for row in rows if labels[row]]
    for label in {labels[row] for row in labelled}:
        others = [row for row in labelled if labels[row] != label]
        is_refuted = others and any(labels[row] == label and row in refuted for row in labelled)
        if not is_refuted and all(refuted.get(row) == label for row in others):
            return label
    return None


def _best_copy(labels: list[str], sizes: dict[int, list[int]], right_label: str | None) -> int:
    """Returns which of the rows in `sizes` to keep: a rightly labelled one, then the largest."""

    def merit(row: int) -> tuple[bool, bool, int, int]:
        width, height = sizes[row]
        return labels[row] == right_label, bool(labels[row]), width * height, -row

    return max(sizes, key=merit)


def _ranked(findings: list[Finding]) -> list[Finding]:
    """Sorts findings: copies across splits and sure labels first, and then by their scores."""

    def position(finding: Finding) -> tuple[bool, bool, float]:
        return not finding.get("across_splits"), not finding.get("sure"), -finding["score"]

    return sorted(findings, key=position)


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
    A second round all but ignores what the first doubted, and so learns from cleaner labels.
    """
    classes, labels = np.unique(labels, return_inverse=True)
    can_be_judged = groups_in_each_class(labels, groups)[labels] >= MIN_IN_CLASS
    targets = np.eye(len(classes), dtype=np.float32)[labels]
    balanced = 1 / np.bincount(labels)[labels]
    doubted = np.zeros(len(labels), bool)
    # The products are small, and on a busy machine BLAS threads spin as they wait for each other.
    with threadpool_limits(1):
        for _ in range(2):
            weights = np.where(doubted, DOUBTED_WEIGHT * balanced, balanced)
            logits = solve(features, targets, "classes", groups, weights).held_out
            probabilities = special.softmax(logits, axis=1)
            given = probabilities[np.arange(len(labels)), labels]
            best = probabilities.max(axis=1)
            doubted = (given < DOUBTED * best) & can_be_judged
    better = classes[probabilities.argmax(axis=1)]
    is_sure = given < SURELY_WRONG * best
    return [
        (row, int(better[row]), float(best[row] - given[row]), bool(is_sure[row]))
        for row in np.flatnonzero((given < PERHAPS_WRONG * best) & can_be_judged).tolist()
    ]


def outliers(features: np.ndarray, groups: np.ndarray) -> list[tuple[int, float]]:
    """Returns (row, score) for images that are unusually far from their nearest neighbours."""
    _, first_rows, group_of = np.unique(groups, return_index=True, return_inverse=True)
    cosines, _ = nearest(None, unit(features[first_rows]), 5)
    distances = 1 - cosines.mean(axis=1)
    usual = np.median(distances)
    # 1.4826 times the median absolute deviation estimates the standard deviation.
    deviation = max(1.4826 * np.median(np.abs(distances - usual)), 1e-3)
    scores = (distances - usual) / deviation
    # In a small or varied set the deviation is so large that no distance could reach FAR.
    is_outlier = (scores > FAR) | (1 - distances < UNLIKE * (1 - usual))
    rows = np.flatnonzero(is_outlier[group_of]).tolist()
    return [(row, float(scores[group_of[row]])) for row in rows]
