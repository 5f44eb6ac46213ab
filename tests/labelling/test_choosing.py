"""The head and the choice of images, on clusters whose truth is known."""

import numpy as np

from vit_jax.data.neighbours import unit
from vit_jax.labelling import choosing
from vit_jax.transfer.solver import solve


def clusters(seed, noise, count=1500, classes=6):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    centres = unit(random.normal(size=(classes, 48)))
    return unit(centres[labels] + noise * random.normal(size=(count, 48))), np.eye(
        classes, dtype=bool
    )[labels]


def test_a_class_with_one_label_is_suggested_beside_one_with_more():
    features, targets = clusters(0, 0.1, 300, 3)
    rows = np.concatenate(
        [np.flatnonzero(targets[:, n])[:size] for n, size in enumerate((2, 1, 1))]
    )
    head = choosing.Suggestions.fit(features, rows, targets[rows], tags=False)
    assert (head.guesses == targets).all(axis=1).mean() > 0.95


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
            head = choosing.Suggestions.fit(features, done, targets[done], tags=False)
        blank = np.delete(np.arange(1500), done)
        truth = (head.guesses == targets).all(axis=1)[blank].mean()
        held_out = solve(features[done], targets[done] * 1.0, "classes").held_out
        naive = (held_out.argmax(1) == targets[done].argmax(1)).mean()
        found.append([truth, head.expected_accuracy(blank), naive])
    truth, estimate, naive = np.mean(found, axis=0)
    assert truth - 0.07 < estimate < truth + 0.02
    assert naive < truth - 0.2


def test_tags_are_suggested_and_their_estimate_is_near_the_truth():
    random = np.random.default_rng(0)
    targets = random.random((1000, 3)) < 0.4
    features = unit(targets @ random.normal(size=(3, 48)) + 2 * random.normal(size=(1000, 48)))
    head = choosing.Suggestions.fit(features, np.arange(200), targets[:200], tags=True)
    truth = (head.guesses == targets).all(axis=1)[200:].mean()
    assert truth > 0.6
    assert truth - 0.07 < head.expected_accuracy(np.arange(200, 1000)) < truth + 0.02
