"""Finds a data set's likely wrong labels, duplicates and outliers. It changes no file."""

import collections
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.config import load_config
from vit_jax.data.copies import components, copy_links, grey, is_crop, links_of
from vit_jax.data.examples import UNSPLIT, Examples, joined
from vit_jax.data.groups import group_numbers
from vit_jax.data.image_split import ImageSplit
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.sources import open_source
from vit_jax.data.sources.table import TableOptions
from vit_jax.data.summaries import bit_depth_of
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.inference.search import readable
from vit_jax.messages import InputError, listed, say


@dataclasses.dataclass(frozen=True)
class Audit:
    images: Examples
    findings: list[dict[str, Any]]  # By kind, and within one the surest first.
    not_checked: dict[str, str]  # By kind: why its check did not run.
    unreadable: dict[str, str]  # By path: why.


def audit(
    source: Any, model: Classifier | str | Path | None = None, **table: str
) -> list[dict[str, Any]]:
    """Audits a source, and gives the findings that `audit --json` prints."""
    found = audit_source(source, model, LoadOptions(), TableOptions(**table))
    for kind, why in found.not_checked.items():
        say(f"The {kind}s were not checked, since {why}.")
    if found.unreadable:
        say(f"These cannot be read:{listed(map(': '.join, found.unreadable.items()))}")
    return found.findings


def audit_source(
    source: Any,
    model: Classifier | str | Path | None,
    load_options: LoadOptions,
    table: TableOptions,
) -> Audit:
    found = open_source(source, labels="optional", table=table)
    model = judge_of(model, load_options)
    is_curated = all(examples.curated for examples in found.values())
    if not (is_curated or model.preprocessing.values) and (
        depth := bit_depth_of(joined(found.values()))
    ):
        fit = dataclasses.replace(
            model.preprocessing, bit_depth=max(depth, model.preprocessing.bit_depth)
        )
        model = dataclasses.replace(model)
        model.preprocessing = fit
    parts: list[ImageSplit] = []
    names: list[str] = []
    problems: dict[str, str] = {}
    for name in sorted(found, key=lambda split: split != "train"):
        part, bad = readable(model, found[name])
        parts, names, problems = [*parts, part], names + [name] * len(part), problems | bad
    if not names:
        raise InputError(f"No image can be read:{listed(map(': '.join, problems.items()))}")
    images = joined([part.examples for part in parts])
    hashes = np.concatenate([part.hashes for part in parts])
    features = model.runner.cached(
        ImageSplit(images, model.preprocessing, hashes, None, 0.0), "Features"
    )
    texts = [images.label(row) for row in range(len(images))]

    def finding(row: int, kind: str, score: float, **more: Any) -> dict[str, Any]:
        about = {"label": texts[row]} | ({"split": names[row]} if names[row] != UNSPLIT else {})
        return {"path": images.ids[row], "kind": kind, "score": score} | more | about

    copies = copy_groups(images, features)
    related = copies if is_curated else group_numbers(images, table.group, features)[0]
    groups = components(len(images), links_of(copies) + links_of(related))
    known = np.flatnonzero([bool(text) for text in texts])
    not_checked = _not_checked(model, texts, hashes[known], groups[known], len(np.unique(copies)))
    far = {} if "outlier" in not_checked else dict(outliers(features, copies))
    doubted = (
        []
        if "label" in not_checked
        else wrong_labels(features[known], images.labels[known], groups[known])
    )
    wrong = [
        finding(known[row], "label", score, suggestion=images.class_names[better], sure=sure)
        for row, better, score, sure in doubted
        if known[row] not in far  # No other class would suit it either.
    ]

    twins, suspect, meanings = [], {known[row] for row, *_ in doubted}, unit(features)
    for group in np.flatnonzero(np.bincount(copies) > 1):
        sizes = {row: _size(images, row) for row in np.flatnonzero(copies == group).tolist()}
        disputed = suspect if len({texts[row] for row in sizes}) > 1 else set()
        # The one to keep is rightly labelled, and of those the largest.
        kept = max(
            sizes,
            key=lambda row: (row not in disputed, bool(texts[row]), np.prod(sizes[row]), -row),
        )
        other = {"same_as": images.ids[kept], "other_label": texts[kept], "other_size": sizes[kept]}
        twins += [
            finding(
                row,
                "duplicate",
                float(meanings[row] @ meanings[kept]),
                size=size,
                **other,
                across_splits=names[row] != names[kept],
            )
            for row, size in sizes.items()
            if row != kept
        ]
    unusual = [finding(row, "outlier", score) for row, score in far.items()]
    ranked = [
        sorted(
            kind,
            key=lambda each: (not each.get("across_splits"), not each.get("sure"), -each["score"]),
        )
        for kind in (wrong, twins, unusual)
    ]
    return Audit(images, [each for kind in ranked for each in kind], not_checked, problems)


def _size(images: Examples, row: int) -> list[int]:
    """Gives an image's own width and height."""
    return list(images.read_with(side=0).read(images.ids[row]).size)


def _not_checked(
    model: Classifier, texts: list[str], hashes: np.ndarray, groups: np.ndarray, distinct: int
) -> dict[str, str]:
    """Says which checks cannot run, and why. `hashes` and `groups` are of the labelled images."""
    found = (
        {"outlier": f"it needs {MIN_FOR_OUTLIERS} different images"}
        if distinct < MIN_FOR_OUTLIERS
        else {}
    )
    labels = list(filter(None, texts))
    sizes = collections.Counter(label for label, _ in set(zip(labels, groups, strict=True)))
    if not labels:
        found["label"] = "the images have no labels"
    elif any(";" in label or "|" in label for label in labels):
        found["label"] = "some images have several labels"
    elif len(sizes) < 2 or max(sizes.values()) < FOLDS:
        found["label"] = f"it needs two classes, and {FOLDS} unrelated images in one"
    elif model.class_names and np.isin(hashes, model.seen.body.hashes).mean() > 0.5:
        found["label"] = "this model was trained on them, and would defend them. Leave out --model"
    return found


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


FOLDS = 5
# A label is doubted if its probability is under this fraction of the best class's.
# The second gives the findings that are less sure.
DOUBT, SOME_DOUBT = 0.1, 0.8
CROP_DISTANCE = 0.1  # Only images whose features are this near are searched for a crop.
MIN_FOR_OUTLIERS, MIN_CROPPED_SIDE = 20, 96
FAR = 4.0  # An outlier is this many deviations further from its neighbours than is usual.


def copy_groups(images: Examples, features: np.ndarray) -> np.ndarray:
    """Numbers the groups of copies. Features only propose crops, and the pixels decide."""
    links = copy_links(images)
    if len(images) < 2:
        return components(len(images), links)
    groups, (cosines, others) = components(len(images), links), nearest(None, unit(features), 10)
    distances = 1 - cosines
    near = (distances[:, 0] < np.minimum(CROP_DISTANCE, distances[:, -1] / 3)) & (
        groups != groups[others[:, 0]]
    )

    def is_cropped(pair: tuple[Any, Any]) -> bool:
        one, other = (grey(images, row) for row in pair)
        return min(*one.size, *other.size) >= MIN_CROPPED_SIDE and (
            is_crop(one, other) or is_crop(other, one)
        )

    pairs = sorted(
        {(min(row, others[row, 0]), max(row, others[row, 0])) for row in np.flatnonzero(near)}
    )
    return components(
        len(images), links + [(int(a), int(b)) for a, b in pairs if is_cropped((a, b))]
    )


def wrong_labels(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> list[tuple[int, int, float, bool]]:
    """Gives (row, a better label, its probability less the given one's, whether that is sure).

    Each image is judged by a linear classifier that saw neither it nor a related image.
    A second round leaves out what the first doubted, and so learns from cleaner labels.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold
    from threadpoolctl import threadpool_limits

    classes, labels = np.unique(labels, return_inverse=True)
    # A class needs a few different images before the others can say what one of it is like.
    sizes = np.bincount(np.unique(np.c_[labels, groups], axis=0)[:, 0])

    x, rows = unit(features - features.mean(axis=0)), np.arange(len(labels))
    doubted = np.zeros(len(labels), bool)
    # The products are small, and on a busy machine BLAS threads spin as they wait for each other.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
        folds = list(splitter.split(x, labels, groups))
        for _ in range(2):
            probabilities = np.zeros((len(labels), len(classes)))
            for taught, judged in folds:
                if len(set(labels[taught := taught[~doubted[taught]]])) > 1 and len(judged):
                    judge = LogisticRegression(C=10, class_weight="balanced", max_iter=300)
                    judge.fit(x[taught], labels[taught])
                    probabilities[np.ix_(judged, judge.classes_)] = judge.predict_proba(x[judged])
            given, best = probabilities[rows, labels], probabilities.max(axis=1)
            doubted = (given < 3 * DOUBT * best) & (sizes[labels] >= FOLDS)
    better = classes[probabilities.argmax(axis=1)]
    listed_rows = rows[(given < SOME_DOUBT * best) & (sizes[labels] >= FOLDS)]
    return [
        (row, int(better[row]), float(best[row] - given[row]), bool(given[row] < DOUBT * best[row]))
        for row in listed_rows
    ]


def outliers(features: np.ndarray, groups: np.ndarray) -> list[tuple[int, float]]:
    """Gives (row, score) for images that are unusually far from their nearest neighbours."""
    _, distinct, group_of = np.unique(groups, return_index=True, return_inverse=True)

    distances = 1 - nearest(None, unit(features[distinct]), 5)[0].mean(axis=1)
    usual = np.median(distances)
    deviation = max(1.4826 * np.median(np.abs(distances - usual)), 1e-3)
    scores = ((distances - usual) / deviation)[group_of]
    return [(row, float(scores[row])) for row in np.flatnonzero(scores > FAR).tolist()]
