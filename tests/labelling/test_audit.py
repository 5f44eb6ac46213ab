import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.support import save, scene, snapshot, write_colours
from vit_jax.data import neighbours
from vit_jax.labelling import audit


def clusters(count, classes=4):
    random = np.random.default_rng(0)
    labels = np.arange(count) % classes
    return 2 * random.normal(size=(classes, 32))[labels] + random.normal(size=(count, 32)), labels


def test_changed_labels_are_found_with_the_true_ones():
    features, labels = clusters(200)
    given, changed = labels.copy(), [3, 50, 77, 120, 199]
    given[changed] = (given[changed] + 1) % 4
    found = audit.wrong_labels(features, given, np.arange(200))
    assert [(row, better) for row, better, _, sure in found if sure] == [
        (n, labels[n]) for n in changed
    ]


def test_a_wrong_label_is_not_defended_by_its_own_copies():
    features, labels = clusters(60)
    odd = features[0] + 6 * np.eye(32)[0]
    features, labels = np.r_[features, [odd] * 10], np.r_[labels, [1] * 10]
    found = audit.wrong_labels(features, labels, np.minimum(np.arange(70), 60))
    assert [row for row, *_, sure in found if sure] == list(range(60, 70))


def test_outliers_stand_out_even_with_their_copies():
    features = np.r_[clusters(100)[0], [np.random.default_rng(1).normal(size=32)] * 7]
    found = audit.outliers(features, np.minimum(np.arange(107), 100))
    assert [row for row, _ in found] == list(range(100, 107))


def test_an_outlier_stands_out_among_few_and_varied_images():
    random = np.random.default_rng(0)
    shared = np.linspace(0.6, 3, 40)[:, None] * np.ones((1, 400))
    features = np.r_[shared, np.zeros((2, 400))] + random.normal(size=(42, 400))
    features[:40, :200] *= np.resize([1, -1], (40, 1))
    found = dict(audit.outliers(features, np.arange(42)))
    assert list(found) == [40, 41]


@pytest.mark.parametrize(
    ("refuted", "expected"),
    [({}, None), ({0: "dog"}, "dog"), ({0: "owl"}, None), ({0: "dog", 1: "owl"}, None)],
)
def test_a_copys_label_is_right_only_if_the_other_is_surely_wrong_in_its_favour(refuted, expected):
    assert audit._right_label(["cat", "dog", ""], [0, 1, 2], refuted) == expected


def test_the_command_asks_about_copies_that_it_cannot_judge(cli, trained, tmp_path):
    save(scene(1), tmp_path / "cat/first.png")
    save(scene(1), tmp_path / "dog/copy.png")
    assert (
        "which label is right, 'dog' or 'cat'?" in cli("audit", tmp_path, f"--model={trained}")[1]
    )


def test_the_nearest_need_no_matrix_of_all_pairs(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", 2**16)
    features = neighbours.unit(clusters(3000)[0])
    tracemalloc.start()
    _, rows = neighbours.nearest(None, features, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000**2 / 2
    np.testing.assert_array_equal(rows[:99], np.argsort(-features[:99] @ features.T)[:, 1:4])


def test_the_command_names_files_and_changes_none(trained, tmp_path, cli, monkeypatch):
    data = write_colours(tmp_path / "data/train", 12, seed=3).parent
    wrong = (data / "train/red/0.png").rename(data / "train/blue/<b>.png")
    (data / "test/green").mkdir(parents=True)
    copy, original = data / "test/green/copy.jpg", data / "train/green/1.png"
    Image.open(original).resize((64, 64)).save(copy, quality=98, subsampling=0)
    shutil.copy(__file__, data / "train/red/broken.png")
    before, page = snapshot(data), tmp_path / "audit.html"

    status, out, err = cli("audit", data, f"--model={trained}", "--json", f"--out={page}")
    found = list(map(json.loads, out.splitlines()))
    assert (status, snapshot(data), "broken.png" in err) == (0, before, True)
    assert found == vit_jax.audit(data, trained)
    assert [
        (x["path"], x.get("suggestion") or x["same_as"]) for x in found if x["kind"] != "outlier"
    ] == [
        (str(wrong), "red"),
        (str(original), str(copy)),  # The larger one is kept.
    ]
    text = page.read_text(encoding="utf-8")
    assert "&lt;b&gt;.png" in text
    assert all(words in text for words in ("in another split", "8x8 copy", "(64x64)", "broken.png"))
    assert "<b>" not in text


def test_a_check_that_did_not_run_says_so(cli, trained, colours, tmp_path):
    out = cli("audit", colours / "test/red", f"--model={trained}", f"--out={tmp_path}/a.html")[1]
    for text in (out, (tmp_path / "a.html").read_text(encoding="utf-8")):
        assert "Likely wrong labels: not checked, since the images have no labels" in text
        assert "Like no other image: not checked" in text


def test_a_model_does_not_judge_the_labels_that_it_was_trained_on(cli, trained, colours):
    out = cli("audit", colours, f"--model={trained}")[1]
    assert "labels: not checked, since this model was trained" in out
