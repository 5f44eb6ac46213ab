"""Finds a data set's likely wrong labels, duplicates and outliers. It changes no file."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.cache import cached_rows, digest
from vit_jax.config import load_config
from vit_jax.data.examples import UNSPLIT, Examples, joined
from vit_jax.data.image_split import DECODER, ImageSplit
from vit_jax.data.loader import on_all_cores
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sources import absolute_source, open_source
from vit_jax.inference.classifier import Classifier
from vit_jax.inference.loader import LoadOptions, load_classifier
from vit_jax.inference.search import readable
from vit_jax.messages import InputError, listed, say
from vit_jax.tasks.neighbours import nearest, unit

THUMBNAIL = Preprocessing((12, 12), "squash", interpolation="bilinear")


@dataclasses.dataclass(frozen=True)
class Audit:
    images: Examples
    findings: list[dict[str, Any]]  # By kind, and within one the surest first.


def audit(source: str | Path, model: Classifier | str | Path | None = None) -> list[dict[str, Any]]:
    """Audits a source, and gives the findings that `audit --json` prints."""
    return audit_source(str(source), model, LoadOptions()).findings


def audit_source(
    source: str, model: Classifier | str | Path | None, load_options: LoadOptions
) -> Audit:
    found = open_source(source, labels="optional")
    model = _judge(model, load_options, source)
    parts: list[ImageSplit] = []
    names: list[str] = []
    problems: list[str] = []
    for name in sorted(found, key=lambda split: split != "train"):
        part, bad = readable(model, found[name])
        parts, names, problems = [*parts, part], names + [name] * len(part), problems + bad
    if not names:
        raise InputError(f"No image can be read:{listed(problems)}")
    if problems:
        say(f"Warning: {len(problems):,} image(s) cannot be read:{listed(problems, 50)}")
    images = joined([part.examples for part in parts])
    hashes = np.concatenate([part.hashes for part in parts])
    everything = ImageSplit(images, model.preprocessing, hashes, None, 0.0)
    features = model.runner.cached(everything, "Features")
    texts = [images.label(row) for row in range(len(images))]

    def finding(row: int, kind: str, score: float, **more: Any) -> dict[str, Any]:
        about = {"label": texts[row]} | ({"split": names[row]} if names[row] != UNSPLIT else {})
        return {"path": images.ids[row], "kind": kind, "score": score} | more | about

    groups, twins = np.arange(len(images)), []
    for row, first, score in copies(features, _thumbnails(everything)):
        groups[row] = first
        other = {"same_as": images.ids[first], "other_label": texts[first]}
        twins.append(
            finding(row, "duplicate", score, **other, across_splits=names[row] != names[first])
        )
    far = dict(outliers(features, groups))
    known = np.flatnonzero([bool(text) and ";" not in text for text in texts])
    doubted = (
        wrong_labels(features[known], images.labels[known], groups[known]) if len(known) else []
    )
    wrong = [
        finding(known[row], "label", score, suggestion=images.class_names[better])
        for row, better, score in doubted
        if known[row] not in far  # No other class would suit it either.
    ]
    unusual = [finding(row, "outlier", score) for row, score in far.items()]
    ranked = [
        sorted(kind, key=lambda each: (not each.get("across_splits"), -each["score"]))
        for kind in (wrong, twins, unusual)
    ]
    return Audit(images, [each for kind in ranked for each in kind])


def _judge(
    model: Classifier | str | Path | None, load_options: LoadOptions, source: str
) -> Classifier:
    """Loads the model whose features are used: by default `linear_probe`'s, to share its cache."""
    if model is None:
        probe = load_config("linear_probe")
        model = load_classifier(probe.init_from, load_options, "audit", probe.data.image_size)
        whole = {"resize": probe.data.resize, "crop_fraction": 1.0}
        model.preprocessing = dataclasses.replace(model.preprocessing, **whole)
        return model
    if not isinstance(model, Classifier):
        model = load_classifier(model, load_options, "audit")
    config = model.metadata.config
    learned = model.class_names and config.get("transfer.method") != "linear_probe"
    if learned and config.get("data.source") == absolute_source(source):
        say(
            "Warning: this model was trained on these labels, and will defend the wrong ones. "
            "Leave out --model, or name one that never saw them."
        )
    return model


def _thumbnails(split: ImageSplit) -> np.ndarray:
    def one(row: int) -> np.ndarray:
        return THUMBNAIL.fit(split.examples.read(split.examples.ids[row]))

    key = digest("thumbnails", DECODER, THUMBNAIL)
    return cached_rows(key, split.hashes, lambda rows: list(on_all_cores(one, rows)))


# What looks wrong in a data set, as plain functions of its features. Each finding names a row.


FOLDS = 5
DOUBT = 0.1  # A label is doubted if its probability is under this fraction of the best class's.
SAME_LOOK, SOME_MEANING = 0.98, 0.5  # A copy's thumbnail is the same, and its features are near.
SAME_MEANING = 0.97  # Or its features are the same, as after a small crop.
FAR = 4.0  # An outlier is this many deviations further from its neighbours than is usual.


def copies(features: np.ndarray, thumbnails: np.ndarray) -> list[tuple[int, int, float]]:
    """Gives (row, the earlier row that it repeats, their similarity) for each duplicate."""
    from scipy.sparse import coo_array, csgraph

    if len(features) < 2:
        return []
    looks = thumbnails.reshape(len(thumbnails), -1, 3).astype(np.float32)
    # The last number stands in for the pattern of an image that is all one colour.
    looks = np.c_[
        (looks - looks.mean(axis=1, keepdims=True)).reshape(len(looks), -1), looks.mean(1) / 16
    ]
    looks, meanings = unit(looks), unit(features)
    rows, others = [], []
    for space in (looks, meanings):
        for near in nearest(None, space, 3)[1].T:
            look, meaning = (np.einsum("nd,nd->n", x, x[near]) for x in (looks, meanings))
            same = (look > SAME_LOOK) & (meaning > SOME_MEANING) | (meaning > SAME_MEANING)
            rows += np.flatnonzero(same).tolist()
            others += near[same].tolist()
    links = coo_array((np.ones(len(rows)), (rows, others)), shape=(len(looks),) * 2)
    groups = csgraph.connected_components(links, directed=False)[1]
    firsts = np.unique(groups, return_index=True)[1][groups]
    return [
        (row, int(first), float(max(x[row] @ x[first] for x in (looks, meanings))))
        for row, first in enumerate(firsts)
        if row != first
    ]


def wrong_labels(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> list[tuple[int, int, float]]:
    """(row, a better label, its probability less the given one's).

    Each image is judged by a linear classifier that saw neither it nor a copy from its group.
    A second round leaves out what the first doubted, and so learns from cleaner labels.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold
    from threadpoolctl import threadpool_limits

    classes, labels = np.unique(labels, return_inverse=True)
    # A class needs a few different images before the others can say what one of it is like.
    sizes = np.bincount(np.unique(np.c_[labels, groups], axis=0)[:, 0])
    if len(classes) < 2 or sizes.max() < FOLDS:
        return []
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
            doubted = (given < DOUBT * best) & (sizes[labels] >= FOLDS)
    better = classes[probabilities.argmax(axis=1)]
    return [(row, int(better[row]), float(best[row] - given[row])) for row in rows[doubted]]


def outliers(features: np.ndarray, groups: np.ndarray) -> list[tuple[int, float]]:
    """Gives (row, score) for images that are unusually far from their nearest neighbours."""
    _, distinct, group_of = np.unique(groups, return_index=True, return_inverse=True)
    if len(distinct) < 20:
        return []
    distances = 1 - nearest(None, unit(features[distinct]), 5)[0].mean(axis=1)
    usual = np.median(distances)
    deviation = max(1.4826 * np.median(np.abs(distances - usual)), 1e-3)
    scores = ((distances - usual) / deviation)[group_of]
    return [(row, float(scores[row])) for row in np.flatnonzero(scores > FAR).tolist()]
