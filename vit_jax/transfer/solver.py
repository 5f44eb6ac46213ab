"""Fits a linear head to fixed features, in closed form: features in, head out, with no training.

    head = solve(features, one_hot_labels, "classes", groups)
    logits = head.outputs(other_features)

The head is a ridge regression onto the targets, which classifies about as well as logistic
regression does (Rifkin et al. 2003, "Regularized Least-Squares Classification"). Its advantage is
that the outputs of a head that never saw an image follow from one formula, with no second fit. So
the penalty and the temperature are both chosen on held-out outputs, at almost no cost.
"""

import dataclasses
from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
from scipy import linalg, optimize, special

# One class for each image, any number of tags, or numbers. Classes and tags get logits.
Kind = Literal["classes", "tags", "numbers"]

PENALTIES = 10.0 ** np.arange(-3, 2.1, 0.5)  # As multiples of the features' total variance.
MAX_RANK = 2000  # Wider features are projected onto the span of so many images.
MAX_GAIN = 100.0


@dataclasses.dataclass(frozen=True)
class Head:
    kernel: np.ndarray  # [features, outputs]
    bias: np.ndarray  # [outputs]
    held_out: np.ndarray  # [images, outputs], each from a head that never saw the image's group.
    loss: float  # The mean loss of those outputs.

    def outputs(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias[None]


def solve(
    features: np.ndarray,
    targets: np.ndarray,
    kind: Kind,
    groups: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> Head:
    """Returns the head for features [images, features] and targets [images, outputs].

    Related images share a number in `groups`. `weights` say how much each image counts.
    """
    sample = np.random.default_rng(0).permutation(len(features))[:MAX_RANK]
    basis = Basis.of(features[sample])
    return basis.expanded(ridge(basis.reduced(features), targets, kind, groups, weights))


@dataclasses.dataclass(frozen=True)
class Basis:
    """Standardises features, and gives them at most as many dimensions as a sample has images.

    A ridge regression's weights lie in the span of its images. So nothing is lost where the sample
    is all the images, and past that the time and the memory grow only linearly.
    """

    mean: np.ndarray  # [features]
    scale: np.ndarray  # [features]
    axes: np.ndarray | None  # [features, rank], orthonormal. Narrow features need none.

    @classmethod
    def of(cls, sample: np.ndarray) -> Self:
        mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = sample - mean
        variance = np.einsum("nf,nf->f", centred, centred) / len(sample)
        # A feature that hardly varies is mostly rounding error, which must not be magnified.
        scale = 1 / np.sqrt(variance + 0.01 * variance.mean() + 1e-12)
        if sample.shape[1] <= len(sample):
            return cls(mean, scale, None)
        centred *= scale
        values, vectors = _principal_axes(centred @ centred.T)
        return cls(mean, scale, centred.T @ (vectors / np.sqrt(values)).astype(np.float32))

    def reduced(self, features: np.ndarray) -> np.ndarray:
        standardised = (features - self.mean) * self.scale
        return standardised if self.axes is None else standardised @ self.axes

    def expanded(self, head: Head) -> Head:
        """Turns a head for reduced features into the same function of the features themselves."""
        kernel = head.kernel if self.axes is None else self.axes @ head.kernel
        kernel = kernel * self.scale[:, None]
        return dataclasses.replace(head, kernel=kernel, bias=head.bias - self.mean @ kernel)


def ridge(
    features: np.ndarray,
    targets: np.ndarray,
    kind: Kind,
    groups: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    is_scored: np.ndarray | bool = True,
) -> Head:
    """Like `solve`, for features that a `Basis` has reduced. Tries each of the `PENALTIES`.

    Only the images that are scored have a say in the penalty and the temperature.
    """
    weights = np.ones(len(features)) if weights is None else weights / weights.mean()
    roots = np.sqrt(weights, dtype=np.float32)[:, None]
    mean = (weights.astype(np.float32) @ features) / len(features)
    prior = weights @ targets / len(features)

    # With x = U S V^T, the fitted values are U diag(s^2 / (s^2 + penalty)) U^T y.
    x = features - mean
    x *= roots
    y = (roots * (targets - prior)).astype(np.float32)
    values, axes = _principal_axes(x.T @ x)  # s^2 and V
    directions = x @ (axes / np.sqrt(values)).astype(np.float32)  # U
    del x
    along = directions.T @ y
    penalties = PENALTIES * values.sum() / len(features)
    shrinkages = (values / (values + penalties[:, None])).astype(np.float32)  # [penalties, rank]

    best = None
    hats = _HatMatrices.of(directions, roots, shrinkages, groups)
    for index, shrinkage in enumerate(shrinkages):
        residuals = y - directions @ (shrinkage[:, None] * along)
        held_out = targets - hats.held_out(index, residuals) / roots
        gain, offset = _calibration(held_out, targets, prior, kind, weights * is_scored)
        held_out = (gain * held_out + offset).astype(np.float32)
        loss = float(np.average(losses(held_out, targets, kind), weights=weights * is_scored))
        if best is None or loss < best.loss:
            kernel = axes @ ((shrinkage / np.sqrt(values))[:, None] * along)
            bias = gain * (prior - mean @ kernel) + offset
            best = Head((gain * kernel).astype(np.float32), bias.astype(np.float32), held_out, loss)
    assert best
    return best


def _principal_axes(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues that are more than rounding error, and their eigenvectors."""
    values, vectors = linalg.eigh(gram, driver="evd", check_finite=False)
    is_kept = values > 1e-6 * values.max(initial=0) + 1e-12
    return values[is_kept], vectors[:, is_kept]


@dataclasses.dataclass(frozen=True)
class _HatMatrices:
    """The matrix H that turns targets into fitted values, for each penalty.

    Had a group of images been left out, its residuals r would have been (I - H_gg)^-1 r, where H_gg
    is the group's own block of H. For one image that is r / (1 - its leverage).
    """

    directions: np.ndarray  # [images, rank]
    constant: np.ndarray  # [images, 1]: the direction of the bias, which has no penalty.
    shrinkages: np.ndarray  # [penalties, rank]
    leverages: np.ndarray  # [images, penalties]: the diagonal of each H.
    groups: list[np.ndarray]  # The rows of each group that has several.

    @classmethod
    def of(
        cls,
        directions: np.ndarray,
        roots: np.ndarray,
        shrinkages: np.ndarray,
        groups: np.ndarray | None,
    ) -> Self:
        constant = roots / np.float32(len(roots) ** 0.5)
        leverages = directions**2 @ shrinkages.T + constant**2
        # Where all the images are related, only one at a time can be left out.
        several = [rows for rows in _rows_by_group(groups) if 1 < len(rows) < len(roots)]
        return cls(directions, constant, shrinkages, leverages, several)

    def held_out(self, penalty: int, residuals: np.ndarray) -> np.ndarray:
        """Returns each image's residuals under a head that was fitted without its group."""
        result = residuals / np.maximum(1 - self.leverages[:, [penalty]], 1e-7)
        for rows in self.groups:
            shrunk = self.directions[rows] * np.sqrt(self.shrinkages[penalty])
            a = np.hstack([shrunk, self.constant[rows]], dtype=np.float64)  # H_gg = a a^T
            own = residuals[rows]
            if len(rows) <= a.shape[1]:
                result[rows] = np.linalg.solve(np.eye(len(rows)) - a @ a.T, own)
            else:  # Woodbury's identity gives the same from a smaller matrix.
                result[rows] = own + a @ np.linalg.solve(np.eye(a.shape[1]) - a.T @ a, a.T @ own)
        return result


def _rows_by_group(groups: np.ndarray | None) -> Iterator[np.ndarray]:
    if groups is not None:
        order = np.argsort(groups, kind="stable")
        yield from np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


# A regression's scores are not logits. Scaling them so that they are is called calibration.


def losses(outputs: np.ndarray, targets: np.ndarray, kind: Kind) -> np.ndarray:
    """Returns each image's loss: cross-entropy for classes and tags, or else the squared error."""
    if kind == "classes":
        return -(targets * special.log_softmax(outputs, axis=1)).sum(axis=1)
    if kind == "tags":
        return (np.logaddexp(0, outputs) - targets * outputs).mean(axis=1)
    return ((outputs - targets) ** 2).mean(axis=1)


def loss_of_guessing(targets: np.ndarray, kind: Kind) -> float:
    """Returns the mean loss of a head that knows only the targets' mean."""
    mean = targets.mean(axis=0)
    if kind == "classes":
        return float(special.entr(mean).sum())
    if kind == "tags":
        return float((special.entr(mean) + special.entr(1 - mean)).mean())
    return float(targets.var(axis=0).mean())


def best_gain(
    scores: np.ndarray,
    targets: np.ndarray,
    kind: Kind,
    weights: np.ndarray | None = None,
    offset: np.ndarray | float = 0.0,
) -> float:
    """Returns the factor that makes held-out `gain * scores + offset` the best logits.

    The factor is one over the temperature of Guo et al. 2017 (arXiv:1706.04599). Each target is
    softened by one imagined mistake among all the images, as Platt (1999) does. Otherwise a few
    images that are all right would call for an infinite factor.
    """
    uniform = 1 / targets.shape[1] if kind == "classes" else 0.5
    softened = (targets + (uniform - targets) / (len(targets) + 1)).astype(np.float32)

    def loss(log_gain: float) -> float:
        logits = np.float32(np.exp(log_gain)) * scores + offset
        return float(np.average(losses(logits, softened, kind), weights=weights))

    bounds = -np.log(MAX_GAIN), np.log(MAX_GAIN)
    options = {"xatol": 0.01}
    return float(np.exp(optimize.minimize_scalar(loss, bounds=bounds, options=options).x))


def _calibration(
    scores: np.ndarray, targets: np.ndarray, prior: np.ndarray, kind: Kind, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the gain and the offset that turn scores into outputs.

    Scores that say nothing get no gain, and the outputs then give each label its frequency.
    """
    if kind == "numbers":
        return 1.0, np.zeros_like(prior)
    frequencies = (prior * len(scores) + 0.5) / (len(scores) + 1)
    # Each anchor is a score, and the logit that this score is to have.
    anchors = [(prior, np.log(frequencies))]
    if kind == "tags":  # Where a tag is easy to tell, a score of a half means even odds.
        anchors = [(prior, special.logit(frequencies)), (np.full_like(prior, 0.5), 0 * prior)]
    tried = []
    for score, logit in anchors:
        evidence = (scores - score).astype(np.float32)
        gain = best_gain(evidence, targets, kind, weights, logit.astype(np.float32))
        loss = weights @ losses(gain * evidence + logit, targets, kind)
        tried.append((loss, gain, logit - gain * score))
    return min(tried, key=lambda each: each[0])[1:]
