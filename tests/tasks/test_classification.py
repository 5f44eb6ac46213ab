import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from vit_jax.tasks.classification import Classification


def test_scores_equal_scikit_learns_on_unbalanced_classes():
    random = np.random.default_rng(0)
    labels = random.choice(4, 103, p=[0.7, 0.2, 0.06, 0.04]).astype(np.int32)
    logits = (random.normal(size=(103, 4)) + np.eye(4)[labels] - [0, 0, 0, 9]).astype("f")
    task = Classification(names=list("abcd"))
    targets = task.targets(["abcd"[label] for label in labels])
    report = task.scores(logits, targets) | task.details(
        logits, targets, list(map(str, range(103))), 2
    )

    guesses = logits.argmax(1)
    expected = metrics.precision_recall_fscore_support(
        labels, guesses, average=None, zero_division=0
    )
    actual = [list(row.values()) for row in report["per_class"].values()]
    np.testing.assert_allclose(actual, np.transpose(expected))
    assert report["accuracy"] == metrics.accuracy_score(labels, guesses)
    assert report["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, guesses)
    )
    assert "auroc" not in report
    assert report["top_k_accuracy"] == metrics.top_k_accuracy_score(labels, logits, k=2)
    assert report["loss"] == pytest.approx(
        metrics.log_loss(labels, softmax(logits, axis=-1)), rel=1e-5
    )
    assert report["confusion"] == metrics.confusion_matrix(labels, guesses).tolist()
    worst = softmax(logits, axis=-1)[np.arange(103), labels].argmin()
    assert report["worst_mistakes"][0]["path"] == str(worst)
