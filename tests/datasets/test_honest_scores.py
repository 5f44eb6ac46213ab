"""Nothing is scored on what it trained on, and a small data set still gets a useful score."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.support import save, scene, tiny_config, write_colours
from vit_jax.config.builders import build_task
from vit_jax.datasets.dataset import load_images
from vit_jax.datasets.splitting import Needs
from vit_jax.messages import InputError
from vit_jax.training.build import prepare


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


def test_fine_tuning_holds_out_nothing_that_its_start_was_fitted_on(probe, capsys):
    keys = {"data.val_fraction": 0.4, "transfer.from_probe": False}
    data = prepare(config_of("finetune", probe[0], probe[1], **keys)).data
    assert "a new head" in capsys.readouterr().err
    assert not np.isin(data.splits["val"].hashes, data.seen().all).any()


@pytest.mark.slow
def test_a_rare_tag_gets_a_threshold_that_finds_it(trained, tmp_path, cli):
    files = sorted(write_colours(tmp_path, 30, seed=7).glob("*/*.png"))[:65]  # 5 of them are red.
    rows = [f"{x},{'rötlich' if x.parent.name == 'red' else ''}" for x in files]
    (table := tmp_path / "tags.csv").write_text("\n".join(["path,tags", *rows]), "utf-8")
    vit_jax.train(
        config_of("multi_label", table, trained, **{"data.group": "none"}), run := tmp_path / "run"
    )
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
    keys = {"data.group": "none"}
    results = vit_jax.train(config_of("regression", table, trained, **keys), tmp_path / "run")
    assert results["val_r2"] > 0.9
    assert vit_jax.load(tmp_path / "run").predict(tmp_path / "20.png").value == pytest.approx(
        110, abs=2
    )


def test_the_class_folders_of_given_splits_are_not_taken_for_subjects(tmp_path):
    for n in range(48):
        save(scene(n, 8), tmp_path / ("train", "test")[n // 24] / f"class {n % 12}" / f"{n}.png")
    compared = []

    def features(examples):
        compared.append(len(examples))
        return np.random.default_rng(0).normal(size=(len(examples), 8))

    config = tiny_config(tmp_path)
    load_images(config, build_task(config), None, None, Needs(features=features))
    assert compared == [48]  # With subjects, near-copies would not be sought.
