"""Nothing is scored on what it trained on, and a small data set still gets a useful score."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.support import assert_close, assert_equal, save, scene, tiny_config, write_colours
from vit_jax.messages import InputError
from vit_jax.training.build import prepare
from vit_jax.training.callbacks import Run
from vit_jax.transfer.selection import KeepStartUnlessBeaten


def config_of(name, source, start, **more):
    keys = {"data.source": source, "init_from": start, "data.image_size": ""}
    keys |= {"runtime.devices": 1, "runtime.tensorboard": False, "augment.crop_padding": 0}
    keys |= {"transfer.freeze_blocks": 0} | more
    return vit_jax.load_config(name, keys)


@pytest.fixture(scope="module")
def probe(trained, tmp_path_factory):
    """A cross-validated probe on 36 new images, of which one has the wrong label."""
    root = tmp_path_factory.mktemp("probe")
    data = write_colours(root / "data", 12, seed=7)
    (data / "red/0.png").rename(data / "blue/wrong.png")
    return data, root / "run", vit_jax.train(config_of("linear_probe", data, trained), root / "run")


def test_a_copy_in_two_splits_leaves_train_and_is_counted(colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    shutil.copy(data / "train/red/3.png", data / "test/red/copy.png")
    found = prepare(tiny_config(data)).data
    assert (found.left_out, *map(len, found.splits.values())) == ({"copies_left_out": 1}, 29, 13)


def test_with_nothing_held_out_every_split_is_trained_on(colours):
    everything = prepare(tiny_config(colours, {"data.hold_out": False})).data.splits
    assert {name: len(split) for name, split in everything.items()} == {"train": 42}


def test_an_export_refuses_to_score_its_training_images(trained, colours, tmp_path, cli):
    moved = shutil.copytree(colours / "train", tmp_path / "moved")
    assert cli("export", trained, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0
    status, _, err = cli("evaluate", tmp_path / "export", f"--data={moved}")
    assert (status, "trained on all 30" in err) == (2, True)


def test_training_images_are_scored_when_asked_for_and_marked(trained, colours):
    assert vit_jax.load(trained).evaluate(colours / "train", "train")["trained_on"]


def test_evaluate_knows_the_training_images_wherever_they_are(trained, colours, tmp_path, cli):
    moved = shutil.copytree(colours / "train", tmp_path / "moved")
    shutil.copytree(colours / "test/red", moved / "red/new")
    scores = json.loads(cli("evaluate", trained, f"--data={moved}", "--json")[1])
    assert (scores["examples"], scores["seen_examples"]) == (4, 30)


@pytest.mark.parametrize("key", ["init_from", "teacher"])
def test_val_is_held_out_of_what_a_start_or_a_teacher_has_not_seen(key, trained, colours, tmp_path):
    data = shutil.copytree(colours / "train", tmp_path / "data")
    config = (
        config_of("finetune", data, trained)
        if key == "init_from"
        else tiny_config(data, {key: trained})
    )
    with pytest.raises(InputError, match=r"trained on every image.*data\.score_seen"):
        prepare(config)
    for file in list(write_colours(tmp_path / "new", 2, seed=3).glob("*/*")):
        file.rename(data / file.parent.name / f"new{file.name}")
    experiment = prepare(config)
    assert all("/new" in id for id in experiment.data.splits["val"].examples.ids)
    assert np.isin(vit_jax.load(trained).seen.all, experiment.data.seen().all).all()


def test_a_probe_scores_every_image_out_of_fold_and_trains_on_all(probe, tmp_path, cli):
    data, run, results = probe
    assert (results["val_examples"], results["folds"], results["val_accuracy"]) == (36, 5, 35 / 36)
    assert cli("export", run, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0
    assert "out-of-fold" in (tmp_path / "export/README.md").read_text(encoding="utf-8")
    for model in map(vit_jax.load, (run, tmp_path / "export")):
        scores = model.evaluate()
        assert (scores["loss"], scores["out_of_fold"]) == (results["val_loss"], True)
        assert [x["path"] for x in scores["worst_mistakes"]] == [str(data / "blue/wrong.png")]
        assert len(model.seen.head.hashes) == 36


def test_a_folds_outputs_do_not_depend_on_its_labels(probe, trained):
    experiment = prepare(config_of("linear_probe", probe[0], trained))
    train, heads = experiment.data.splits["train"], experiment.model.heads(experiment.config)
    assert_close(heads.weights, {n: vit_jax.load(probe[1]).weights[n] for n in heads.weights}, 1e-4)
    folds = train.examples.columns["fold"]
    train.labels[folds == 2] = (train.labels[folds == 2] + 1) % 3
    before = heads.out_of_fold.outputs
    refitted = dataclasses.replace(experiment.model.probe, _fitted={}).fit(experiment.config)
    after = refitted.out_of_fold.outputs
    assert_equal(after[folds == 2], before[folds == 2])
    assert np.abs(after - before)[folds != 2].max() > 0.01


@pytest.mark.slow
def test_with_too_little_data_to_tell_fine_tuning_gives_the_probe(probe, tmp_path, capsys):
    data, run, of_probe = probe
    results = vit_jax.train(config_of("finetune", data, run), tmp_path)
    assert "takes 50 unrelated val images" in capsys.readouterr().err
    assert (results["best_step"], "chosen_by_val" in results) == (0, False)
    assert_close(vit_jax.load(tmp_path).weights, vit_jax.load(run).weights, 1e-4)
    assert vit_jax.load(tmp_path).evaluate()["loss"] == pytest.approx(of_probe["val_loss"])
    assert vit_jax.train(config_of("finetune", data, run), tmp_path) == results


@pytest.mark.parametrize(("later", "best_step"), [(0.72, 0), (0.99, 7)])
def test_fine_tuning_refits_the_head_and_must_beat_it_by_more_than_luck(
    probe, later, best_step, monkeypatch, capsys
):
    monkeypatch.setattr("vit_jax.datasets.dataset.MIN_VAL_GROUPS", 3)
    experiment = prepare(config_of("finetune", probe[0], probe[1], **{"data.val_fraction": 0.4}))
    assert "fitted anew" in capsys.readouterr().err
    assert not np.isin(experiment.data.splits["val"].hashes, experiment.data.seen().all).any()
    record = {"start": {"val_accuracy": 0.7}, "defends_start": True}
    chosen = KeepStartUnlessBeaten(experiment, Run(None, record, range(9), {}, 9, True, 0.0))
    state = experiment.step.initial_state()
    chosen.on_evaluation(0, state, {"val_accuracy": 0.7})
    chosen.on_evaluation(7, state, {"val_accuracy": later})
    assert chosen.best["step"] == best_step


@pytest.mark.slow
def test_a_rare_tag_gets_a_threshold_that_finds_it(trained, tmp_path, cli):
    files = sorted(write_colours(tmp_path, 30, seed=7).glob("*/*.png"))[:65]  # 5 of them are red.
    rows = [f"{x},{'rötlich' if x.parent.name == 'red' else ''}" for x in files]
    (table := tmp_path / "tags.csv").write_text("\n".join(["path,tags", *rows]), "utf-8")
    slow = {"optimizer.learning_rate": 1e-4, "train.epochs": 10}
    vit_jax.train(config_of("multi_label", table, trained, **slow), run := tmp_path / "run")
    model = vit_jax.load(run)
    assert model.evaluate()["per_class"]["rötlich"]["recall"] >= 0.8
    out = cli("predict", run, tmp_path / "red/9.png", tmp_path / "blue/9.png", "--csv")[1]
    assert out.startswith("\ufeff")  # Or Excel would spoil the accent.
    assert [row["labels"] for row in csv.DictReader(out.splitlines())] == ["rötlich", ""]


def test_the_interval_counts_subjects_and_not_their_images(trained, tmp_path):
    for n in range(40):
        save(scene(n, 8), tmp_path / ("red", "blue")[n % 2] / f"subject{n % 10}" / f"{n}.png")
    scores = vit_jax.load(trained).evaluate(tmp_path)
    assert (scores["examples"], scores["groups"]) == (40, 10)
    assert np.diff(scores["accuracy_interval"]) > 0.4


@pytest.mark.slow
def test_regression_answers_in_the_labels_units(trained, tmp_path):
    for n in range(40):
        save(Image.new("RGB", (8, 8), (30 + 4 * n, 30, 220 - 4 * n)), tmp_path / f"{n}.png")
    (table := tmp_path / "ages.csv").write_text(
        "path,age\n" + "".join(f"{n}.png,{100 + n / 2}\n" for n in range(40))
    )
    keys = {"data.group": "none", "optimizer.learning_rate": 0.03}
    results = vit_jax.train(config_of("regression", table, trained, **keys), tmp_path / "run")
    assert results["val_r2"] > 0.9
    assert vit_jax.load(tmp_path / "run").predict(tmp_path / "20.png").value == pytest.approx(
        110, abs=2
    )
