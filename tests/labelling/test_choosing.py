"""The head and the choice of images, on clusters whose truth is known."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from vit_jax.data.neighbours import unit
from vit_jax.labelling import choosing


def clusters(seed, noise, count=1500, classes=6):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    centres = unit(random.normal(size=(classes, 48)))
    return unit(centres[labels] + noise * random.normal(size=(count, 48))), np.eye(
        classes, dtype=bool
    )[labels]


def test_the_head_and_its_left_out_margins_are_those_of_ridge_regression():
    features, targets = clusters(0, 0.3, 60, 3)
    head = choosing.Head.fit(features, np.arange(30), targets[:30], tags=False)

    def margins(taught, asked):
        ridge = Ridge(choosing.RIDGE).fit(features[taught], targets[taught] * 1.0)
        return np.diff(np.sort(ridge.predict(features[asked]))[:, -2:])[:, 0]

    np.testing.assert_allclose(head.margins, margins(range(30), range(60)), atol=1e-4)
    each = [margins(np.delete(np.arange(30), n), [n])[0] for n in range(30)]
    np.testing.assert_allclose(head.left_out_margins, each, atol=1e-4)


def test_the_first_images_cover_the_classes_and_copies_are_chosen_once_each():
    features, targets = clusters(0, 0.1)
    first = choosing.next_rows(features, np.arange(1500), np.arange(0), None, 6)
    assert targets[first].sum(axis=0).tolist() == [1] * 6
    copies = choosing.next_rows(features[[0] * 30], np.arange(30), np.arange(0), None, 6)
    assert len(set(copies)) == 6


def test_the_estimate_is_near_the_truth_where_the_labels_own_accuracy_is_not():
    found = []
    for seed in range(6):
        (features, targets), done, head = clusters(seed, 0.3), np.arange(0), None
        for _ in range(8):
            blank = np.delete(np.arange(1500), done)
            done = np.r_[done, choosing.next_rows(features, blank, done, head, 20)]
            head = choosing.Head.fit(features, done, targets[done], tags=False)
        blank = np.delete(np.arange(1500), done)
        truth = (head.guesses == targets).all(axis=1)[blank].mean()
        found.append([truth, head.expected_accuracy(blank)[0], head.left_out_right.mean()])
    truth, estimate, naive = np.mean(found, axis=0)
    assert estimate == pytest.approx(truth, abs=0.04)
    assert naive < truth - 0.1
