"""What looks wrong in a data set, as plain functions of its features. Each finding names a row."""

import warnings

import numpy as np

from vit_jax.inference.neighbours import nearest, unit

FOLDS = 5
DOUBT = 0.1  # A label is doubted if its probability is under this share of the best class's.
SAME_LOOK, SOME_MEANING = 0.98, 0.5  # A copy's thumbnail is the same, and its features are near.
SAME_MEANING = 0.97  # Or its features are the same, as after a small crop.
FAR = 4.0  # An outlier is this many deviations further from its neighbours than is usual.


def copies(features: np.ndarray, thumbnails: np.ndarray) -> list[tuple[int, int, float]]:
    """(row, the earlier row that it repeats, their likeness). Copies of copies join one group."""
    from scipy.sparse import coo_array, csgraph

    if len(features) < 2:
        return []
    looks = thumbnails.reshape(len(thumbnails), -1, 3).astype(np.float32)
    # The last number stands in for the pattern of a picture that is all one colour.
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

    Each picture is judged by a linear classifier that saw neither it nor a copy from its group.
    A second round leaves out what the first doubted, and so learns from cleaner labels.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold
    from threadpoolctl import threadpool_limits

    classes, labels = np.unique(labels, return_inverse=True)
    # A class needs a few different pictures before the others can say what one of it is like.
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
            chances = np.zeros((len(labels), len(classes)))
            for taught, judged in folds:
                if len(set(labels[taught := taught[~doubted[taught]]])) > 1 and len(judged):
                    judge = LogisticRegression(C=10, class_weight="balanced", max_iter=300)
                    judge.fit(x[taught], labels[taught])
                    chances[np.ix_(judged, judge.classes_)] = judge.predict_proba(x[judged])
            given, best = chances[rows, labels], chances.max(axis=1)
            doubted = (given < DOUBT * best) & (sizes[labels] >= FOLDS)
    better = classes[chances.argmax(axis=1)]
    return [(row, int(better[row]), float(best[row] - given[row])) for row in rows[doubted]]


def outliers(features: np.ndarray, groups: np.ndarray) -> list[tuple[int, float]]:
    """(row, by how many deviations it is further from its neighbours than most pictures are)."""
    _, distinct, group_of = np.unique(groups, return_index=True, return_inverse=True)
    if len(distinct) < 20:
        return []
    distances = 1 - nearest(None, unit(features[distinct]), 5)[0].mean(axis=1)
    usual = np.median(distances)
    deviation = max(1.4826 * np.median(np.abs(distances - usual)), 1e-3)
    scores = ((distances - usual) / deviation)[group_of]
    return [(row, float(scores[row])) for row in np.flatnonzero(scores > FAR).tolist()]
