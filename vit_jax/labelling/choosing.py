"""Active learning on fixed features: a head that suggests labels, and which images to ask about.

With few labels the head knows too little to say what it is unsure of, so the first images are
typical ones (Hacohen et al. 2022, arXiv:2202.02794). Later ones are those between two classes, and
spread out, since two like images teach no more than one (Zhdanov 2019, arXiv:1901.05954).
"""

import dataclasses
import functools
import warnings
from typing import Self

import numpy as np
from scipy import special
from sklearn.cluster import KMeans

from vit_jax.data.neighbours import nearest, unit
from vit_jax.transfer.solver import Kind, solve

MAX_FITTED = 8000  # More labels would take the head over a second, and teach it little.
MAX_CLUSTERED = 4000
TYPICAL_FIRST = 20  # So many typical images are labelled before the head chooses any.
CANDIDATES = 5  # For each image to choose, so many uncertain ones are considered.
LEAST_TO_ESTIMATE = 100  # With 40 labels, the estimated accuracy was up to 27 points off.


@dataclasses.dataclass(frozen=True)
class Suggestions:
    """What a linear head that was fitted to the user's labels says of every image."""

    logits: np.ndarray  # [images, classes]
    tags: bool
    labels_fitted: int

    @classmethod
    def fit(cls, features: np.ndarray, rows: np.ndarray, targets: np.ndarray, tags: bool) -> Self:
        """Fits the head. `targets` are [rows, classes], True for the user's labels."""
        if len(rows) > MAX_FITTED:  # A sample is fitted, which favours the rare classes.
            class_sizes = (targets * targets.sum(axis=0)).max(axis=1)
            rarity = 1 / np.maximum(class_sizes, 1)
            random = np.random.default_rng(0)
            kept = random.choice(len(rows), MAX_FITTED, replace=False, p=rarity / rarity.sum())
            rows = rows[kept]
            targets = targets[kept]
        # The first few labels say nothing of how common a class is, so each class counts equally.
        weights = None if tags else 1 / (targets @ targets.sum(axis=0))
        kind: Kind = "tags" if tags else "classes"
        head = solve(features[rows], targets.astype(np.float32), kind, weights=weights)
        return cls(head.outputs(features), tags, len(rows))

    @property
    def guesses(self) -> np.ndarray:
        """Returns [images, classes], with True for each image's class or for each of its tags."""
        if self.tags:
            return self.logits >= 0
        return np.arange(self.logits.shape[1]) == self.logits.argmax(axis=1)[:, None]

    @functools.cached_property
    def margins(self) -> np.ndarray:
        """Returns how far each image is from getting another answer."""
        if self.tags:
            return np.abs(self.logits).min(axis=1)
        return np.diff(np.partition(self.logits, -2, axis=1)[:, -2:])[:, 0]

    def expected_accuracy(self, rows: np.ndarray) -> float | None:
        """Estimates the fraction of these images' suggestions that are right.

        The labelled images were chosen for being hard, so their own accuracy is far too low. The
        estimate is the mean probability of the suggestions, which the solver has calibrated.
        """
        if self.labels_fitted < LEAST_TO_ESTIMATE or not len(rows):
            return None
        if self.tags:
            return float(special.expit(np.abs(self.logits[rows])).prod(axis=1).mean())
        return float(special.softmax(self.logits[rows], axis=1).max(axis=1).mean())


def next_rows(
    features: np.ndarray, blank: np.ndarray, done: np.ndarray, head: Suggestions | None, count: int
) -> np.ndarray:
    """Chooses among the `blank` rows. The user has labelled those that are `done`."""
    if len(blank) <= count:
        return blank
    if head is None or len(done) < max(TYPICAL_FIRST, 2 * head.logits.shape[1]):
        return _typical(features, blank, done, count)
    unsure = blank[np.argsort(head.margins[blank], kind="stable")[: CANDIDATES * count]]
    centres, _ = _centres(features[unsure], count)
    return unsure[_nearest_to(centres, features[unsure])]


def _typical(features: np.ndarray, blank: np.ndarray, done: np.ndarray, count: int) -> np.ndarray:
    """Returns the rows at the centres of the largest clusters that have no label yet."""
    most = max(MAX_CLUSTERED, 2 * count)
    some = np.random.default_rng(0).permutation(blank)[:most]
    clusters = count + min(len(done), 200)  # Some of the clusters have a label already.
    centres, sizes = _centres(features[some], min(clusters, len(some)))
    if len(done):
        sizes[nearest(features[done], unit(centres), 1)[1]] = 0
    largest = np.argsort(-sizes, kind="stable")[:count]
    return some[_nearest_to(centres[largest], features[some])]


def _centres(features: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centres and the sizes of k-means' clusters."""
    with warnings.catch_warnings(action="ignore"):  # Copies may leave fewer clusters.
        found = KMeans(count, n_init=1, max_iter=25, random_state=0).fit(features)
    return found.cluster_centers_, np.bincount(found.labels_, minlength=count)


def _nearest_to(centres: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Returns the row that is nearest to each centre, and no row twice."""
    cosines = unit(centres) @ features.T
    rows = []
    for each in cosines:
        rows.append(int(each.argmax()))
        cosines[:, rows[-1]] = -np.inf
    return np.array(rows, int)
