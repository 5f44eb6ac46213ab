"""A data set that grows keeps its held-out images."""

import csv
import shutil
from pathlib import Path

import pytest
from PIL import Image

import vit_jax
from tests.support import splits_of, tiny_config, write_colours
from vit_jax.datasets.sources import open_source
from vit_jax.messages import InputError


def sides(folder, **keys):
    splits = splits_of(tiny_config(folder, keys))
    return {name: {x.read(file).tobytes() for file in x.ids} for name, x in splits.items()}


def test_an_image_stays_on_its_side_and_its_copies_join_it(tmp_path):
    before = sides(write_colours(tmp_path, 60))
    assert 9 <= len(before["val"]) <= 27
    for index, file in enumerate(sorted((tmp_path / "red").iterdir())):
        Image.open(file).save(tmp_path / f"red/copy of {index}.bmp")
        file.rename(tmp_path / ("blue" if index % 2 else "red") / f"moved {index}.png")
    for file in list(write_colours(tmp_path / "new", 30, seed=9).glob("green/*")):
        file.rename(tmp_path / f"green/new {file.name}")
    shutil.rmtree(tmp_path / "new")
    after = sides(tmp_path)
    assert all(before[name] < after[name] for name in ("train", "val"))
    assert not after["train"] & after["val"]


def test_small_classes_are_on_both_sides(tmp_path):
    splits = splits_of(tiny_config(write_colours(tmp_path, 2)))
    assert [sorted(split.labels) for split in splits.values()] == [[0, 1, 2]] * 2


def test_a_run_can_train_on_every_image(colours, tmp_path):
    config = tiny_config(colours / "train", {"data.hold_out": False})
    assert {k: len(x) for k, x in sides(colours / "train", **{"data.hold_out": False}).items()} == {
        "train": 30
    }
    assert "val_accuracy" not in vit_jax.train(config, tmp_path)
    with pytest.raises(InputError, match="trained on every image"):
        vit_jax.load(tmp_path).evaluate()


def test_a_corrected_table_of_predictions_is_a_source(trained, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_colours(tmp_path / "=new", 1)
    (tmp_path / "=new/broken.png").write_bytes(b"no")
    rows = list(csv.reader(cli("predict", trained, "=new", "--csv")[1].splitlines()))
    next(row for row in rows if "green" in row[0])[1] = "lime"
    rows[0] = [name.replace("_", " ").title() for name in rows[0]]
    (tmp_path / "elsewhere").mkdir()
    with open("elsewhere/labels.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    source = open_source("elsewhere/labels.csv")
    (found,) = source.values()
    assert [found.class_names[n] for n in found.labels] == ["blue", "lime", "red"]
    assert list(map(Path, found.ids)) == sorted(tmp_path.glob("=new/*/0.png"))
