import csv
import json

import numpy as np
import optax
import pytest
from sklearn import metrics

import vit_jax
from tests.support import assert_close, splits_of, tiny_config
from vit_jax.data.examples import Examples
from vit_jax.datasets.sources import open_source
from vit_jax.messages import InputError
from vit_jax.tasks.multi_label import MultiLabel

TAGS = {"red": "warm;red", "green": "", "blue": "cold"}


def test_loss_and_scores_are_those_of_optax_and_scikit_learn():
    random, task = np.random.default_rng(0), MultiLabel(names=list("abcd"))
    targets = np.float32(random.random((50, 4)) < 0.3)
    logits = np.float32(np.round(random.normal(size=(50, 4)) + targets, 1))  # With ties.
    expected = optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=1)
    assert_close(task.loss(logits, targets)["loss"], expected)
    mean = metrics.average_precision_score(targets, logits)
    assert task.scores(logits, targets)["mean_average_precision"] == pytest.approx(mean)
    found = task.details(logits, targets, list(map(str, range(50))), 5)["per_class"]
    ours = [[x[key] for x in found.values()] for key in ("precision", "recall", "f1", "examples")]
    assert_close(
        np.array(ours), np.array(metrics.precision_recall_fscore_support(targets, logits >= 0))
    )


@pytest.mark.parametrize(
    "text",
    [
        "path,labels\na.png,cat;indoor\nb.png,\nc.png,dog\n",
        'path;tags\r\na.png;"indoor; cat;"\r\nb.png;\r\nc.png;dog\r\n',
        "path,label\na.png,indoor\nb.png,\nc.png,dog\na.png,cat\n",
        "path,indoor,cat,dog\na.png,1,1,0\nb.png,0,0,0\nc.png,0,0,1\n",
        "path;indoor;cat;dog\na.png;1,00;1.00E+00;0,0\nb.png;0;0.00E+00;0\nc.png;0;0.00E+00;1\n",
        "File Name\tcat\tdog\tindoor\tnote\na.png\tTRUE\tFALSE\tx\tnew\nb.png\nc.png\t\t1.0\n",
    ],
)
def test_every_way_to_write_tags_reads_alike(text, tmp_path):
    (file := tmp_path / "tags.csv").write_text(text, encoding="utf-8", newline="")
    source = open_source(str(file), labels="tags")
    (examples,) = source.values()
    assert [examples.class_names[n] for n in examples.labels] == ["cat;indoor", "", "dog"]


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.00", "0.00"), ("1.00E+00", "")])
def test_one_column_of_marks_beside_ids_is_a_tag(yes, no, tmp_path):
    (file := tmp_path / "tags.csv").write_text(f"id,cat\na.png,{yes}\nb.png,{no}\n", "utf-8")
    source = open_source(str(file), labels="tags")
    (examples,) = source.values()
    assert [examples.class_names[n] for n in examples.labels] == ["cat", ""]


@pytest.mark.parametrize(
    ("rows", "kind", "message"),
    [("a.png,1,1", "required", "multi_label"), ("a.png,1,2", "tags", "nor 1 for dog on line 2")],
)
def test_odd_marks_are_refused(rows, kind, message, tmp_path):
    text = f"path,cat,dog\n{rows}\nb.png,0,1\nc.png,1,0\n"
    (file := tmp_path / "tags.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        open_source(str(file), labels=kind)


def write_tags(colours, table, misspelt):
    rows = [f"{x},{TAGS[x.parent.name]},{x.parent.parent.name}" for x in colours.rglob("*.png")]
    text = "\n".join(["path,tags,split", *rows])
    table.write_text(text.replace("cold,test", "clod,test", misspelt), "utf-8")
    return table


def test_a_given_split_with_an_unknown_tag_is_refused(colours, tmp_path):
    table = write_tags(colours, tmp_path / "tags.csv", misspelt=1)
    with pytest.raises(InputError, match=r"(?s)clod.*check_labels=false"):
        splits_of(tiny_config(table), False, "tags")
    assert splits_of(tiny_config(table, {"data.check_labels": False}), False, "tags")


def test_a_held_out_tag_that_was_never_trained_scores_zero():
    held_out = Examples(["0", "1", "2"], np.arange(3), ["a", "b", "rare"])
    outputs = np.float32([[5, -5], [-5, 5], [-5, -5]])
    scores = MultiLabel(names=["a", "b"]).score_split([outputs], held_out)
    assert scores["mean_average_precision"] == pytest.approx(2 / 3)


@pytest.mark.slow
def test_evaluate_refuses_a_misspelt_tag(colours, tmp_path):
    table = write_tags(colours, tmp_path / "tags.csv", misspelt=0)
    vit_jax.train(tiny_config(table, {"task": "multi_label", "train.epochs": 1}), tmp_path / "run")
    model = vit_jax.load(tmp_path / "run")
    with pytest.raises(InputError, match=r"(?s)clod.*Rename or remove"):
        model.evaluate(write_tags(colours, tmp_path / "other.csv", misspelt=1))
    assert model.evaluate(write_tags(colours, tmp_path / "other.csv", misspelt=0))["examples"] == 12


@pytest.mark.slow
def test_from_a_table_to_predictions_and_back(colours, tmp_path, cli):
    rows = [f"{x},{TAGS[x.parent.name]},{x.parent.parent.name}" for x in colours.rglob("*.png")]
    (table := tmp_path / "tags.csv").write_text("\n".join(["path,tags,split", *rows]), "utf-8")
    config = tiny_config(table, {"task": "multi_label", "train.epochs": 12})
    run = tmp_path / "run"
    assert vit_jax.train(config, run)["test_mean_average_precision"] == 1
    assert cli("export", run, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0

    out = cli("predict", tmp_path / "export", colours / "test", "--csv", "--top-k=1")[1]
    said = [set(row["labels"].split(";")) for row in csv.DictReader(out.splitlines())]
    assert said == [{"cold"}] * 4 + [{""}] * 4 + [{"red", "warm"}] * 4
    table.write_text(out.replace("cold,cold", "cold;red,cold", 1), "utf-8")
    scores = json.loads(cli("evaluate", run, f"--data={table}", "--json")[1])
    assert scores["per_class"]["red"]["recall"] == 0.8
    assert [wrong["label"] for wrong in scores["worst_mistakes"]] == ["cold;red"]
