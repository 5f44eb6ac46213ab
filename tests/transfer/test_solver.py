"""The solver against scikit-learn's ridge regression, which refits for every held-out group."""

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import Ridge

from vit_jax.transfer import solver


def numbers(count, width, seed=0):
    random = np.random.default_rng(seed)
    features = np.float32(random.normal(3, 2, (count, width)))
    targets = features[:, :2] - features[:, 2:4] + random.normal(size=(count, 2))
    return features, targets


def blobs(count, classes, distance, seed=0):
    random = np.random.default_rng(seed)
    centres = distance * np.random.default_rng(99).normal(size=(classes, 20))
    labels = random.integers(classes, size=count)
    return np.float32(centres[labels] + random.normal(size=(count, 20))), labels


@pytest.mark.parametrize("width", [5, 80])  # Fewer features than images, and more.
@pytest.mark.parametrize("group_size", [1, 3, 10])
def test_the_head_and_its_held_out_outputs_are_those_of_refitting(width, group_size, monkeypatch):
    monkeypatch.setattr(solver, "PENALTIES", np.array([0.3]))
    features, targets = numbers(30, width)
    groups = np.arange(30) % (30 // group_size)
    weights = np.linspace(0.5, 1.5, 30)
    head = solver.solve(features, targets, "numbers", groups, weights)

    x = np.float64(features - features.mean(axis=0))
    x /= np.sqrt(x.var(axis=0) + 0.01 * x.var(axis=0).mean())
    variance = np.average((x - np.average(x, 0, weights)) ** 2, 0, weights).sum()

    def refitted(rows):
        return Ridge(0.3 * variance).fit(x[rows], targets[rows], weights[rows]).predict(x)

    np.testing.assert_allclose(head.outputs(features), refitted(groups >= 0), atol=1e-3)
    for group in np.unique(groups):
        own = groups == group
        np.testing.assert_allclose(head.held_out[own], refitted(~own)[own], atol=1e-3)


def test_the_probabilities_of_new_images_are_calibrated():
    features, labels = blobs(4600, 4, distance=0.3)
    head = solver.solve(features[:600], np.eye(4)[labels[:600]], "classes")
    probabilities = special.softmax(head.outputs(features[600:]), axis=1)
    accuracy = (probabilities.argmax(axis=1) == labels[600:]).mean()
    assert 0.5 < accuracy < 0.9
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.03)


def test_features_that_say_nothing_give_each_class_its_frequency():
    features = blobs(400, 2, distance=0)[0]
    labels = (np.arange(400) < 40).astype(int)
    head = solver.solve(features, np.eye(2)[labels], "classes")
    probabilities = special.softmax(head.outputs(blobs(100, 2, 0, seed=1)[0]), axis=1)
    assert np.abs(probabilities[:, 1] - 0.1).mean() < 0.04


def test_a_few_images_that_are_all_right_do_not_make_the_head_certain():
    features, labels = blobs(10, 2, distance=10)
    head = solver.solve(features, np.eye(2)[labels], "classes")
    assert (head.held_out.argmax(axis=1) == labels).all()
    assert 0.9 < special.softmax(head.held_out, axis=1).max(axis=1).mean() < 0.99


@pytest.mark.parametrize("count", [1, 2, 5])
def test_images_that_are_all_alike_give_a_finite_head(count):
    head = solver.solve(np.ones((count, 8), np.float32), np.eye(2)[np.arange(count) % 2], "classes")
    assert np.isfinite(head.outputs(np.zeros((1, 8), np.float32))).all()
    assert np.isfinite(head.held_out).all()


def test_more_images_than_the_rank_still_find_the_signal(monkeypatch):
    monkeypatch.setattr(solver, "MAX_RANK", 15)
    features, labels = blobs(400, 3, distance=1)
    head = solver.solve(features[:300], np.eye(3)[labels[:300]], "classes")
    assert (head.outputs(features[300:]).argmax(axis=1) == labels[300:]).mean() > 0.9
