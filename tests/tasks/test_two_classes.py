"""Scores that a rare class cannot hide from: balanced accuracy, AUROC and thresholds."""

import json
import types

import numpy as np
import pytest
from PIL import Image
from scipy import special, stats
from sklearn import metrics

import vit_jax
from tests.support import save, tiny_flags
from vit_jax.messages import note_on_accuracy
from vit_jax.tasks.classification import Classification
from vit_jax.viz import report

NAMES = ["good", "torn"]


class Split:
    def __init__(self, labels, groups=None):
        self.labels = np.array(labels)
        self.examples = types.SimpleNamespace(columns={"group": groups})

    def __len__(self):
        return len(self.labels)

    def label(self, row):
        return NAMES[self.labels[row]]


def scores_of(logits, labels):
    """Scores a val split as training does, from outputs that come in batches."""
    batches = np.array_split(np.float32(logits), 3)
    return Classification(names=NAMES).evaluate(lambda *_: iter(batches), {"val": Split(labels)})


def noisy(count=200):
    random = np.random.default_rng(0)
    labels = (random.random(count) < 0.15).astype(int)
    logits = 2 * random.normal(size=(count, 2)) + 2 * np.eye(2)[labels]
    return logits.round(), labels  # Rounding makes ties.


def test_the_auroc_is_the_fraction_of_pairs_in_the_right_order():
    logits, labels = noisy()
    log_odds = logits[:, 1] - logits[:, 0]
    pairs = log_odds[labels == 1, None] - log_odds[None, labels == 0]
    expected = (pairs > 0).mean() + (pairs == 0).mean() / 2
    assert scores_of(logits, labels)["val_auroc"] == pytest.approx(expected)


def test_the_auroc_tells_apart_answers_whose_probabilities_round_to_one():
    assert scores_of([[0, 50], [0, 60], [0, 70]], [0, 1, 1])["val_auroc"] == 1


@pytest.mark.parametrize(("logit", "labels"), [(1.0, [0, 0, 0]), (np.nan, [0, 1, 1])])
def test_an_auroc_that_is_not_defined_is_left_out(logit, labels):
    assert "val_auroc" not in scores_of([[0, logit]] * 3, labels)


def test_always_answering_good_scores_chance_and_gets_a_note():
    scores = scores_of([[1, 0]] * 20, [0] * 19 + [1])
    assert scores["val_balanced_accuracy"] == scores["val_auroc"] == 0.5
    assert "balanced accuracy is 50.0%" in note_on_accuracy(scores, "val_")


@pytest.mark.parametrize("scores", [{"accuracy": 0.9, "balanced_accuracy": 0.88}, {"accuracy": 1}])
def test_an_honest_accuracy_gets_no_note(scores):
    assert not note_on_accuracy(scores)


def test_each_threshold_has_scikit_learns_counts_and_scipys_intervals():
    logits, labels = noisy()
    probabilities = special.softmax(logits, axis=1)
    table, _ = report._threshold_tables(NAMES, probabilities, Split(labels, np.arange(200)))
    assert table["sought"] == "torn"
    for caught, rejected in table["rows"]:
        counts = metrics.confusion_matrix(labels, probabilities[:, 1] >= caught["threshold"])
        for cell, row in zip((rejected, caught), counts, strict=True):
            expected = stats.binomtest(row[1], row.sum())
            assert cell["fraction"] == pytest.approx(expected.statistic)
            assert cell["interval"] == pytest.approx(
                expected.proportion_ci(method="wilson"), abs=1e-6
            )


def test_copies_do_not_narrow_a_thresholds_interval():
    logits, labels = noisy()

    def intervals(rows):
        probabilities = special.softmax(logits[rows], axis=1)
        table, _ = report._threshold_tables(NAMES, probabilities, Split(labels[rows], rows))
        return [cell["interval"] for row in table["rows"] for cell in row]

    np.testing.assert_allclose(intervals(np.arange(200).repeat(3)), intervals(np.arange(200)))


@pytest.mark.slow
def test_every_command_says_that_a_rare_class_is_missed(cli, tmp_path):
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for number in range(40):
            name = "<i>torn" if number < 4 else "good"
            pixels = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
            save(Image.fromarray(pixels), tmp_path / f"data/{split}/{name}/{number}.png")
    run = tmp_path / "run"
    _, out, err = cli(*tiny_flags(tmp_path / "data", run, {"train.epochs": 2}))
    results = json.loads(out)
    assert "Note: The accuracy hides" in err

    scores = vit_jax.load(run).evaluate()
    assert scores["balanced_accuracy"] == results["test_balanced_accuracy"] == 0.5
    assert scores["auroc"] == pytest.approx(results["test_auroc"])
    assert "The accuracy hides" in cli("evaluate", run)[1]

    assert cli("report", run, f"--out={tmp_path}/r.html")[0] == 0
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "The accuracy hides" in page
    assert "<th>&lt;i&gt;torn: caught" in page
    assert "<td>50%<td>0.0% (0 of 4)<td>0.0% to 49.0%<td>0.0% (0 of 36)" in page
