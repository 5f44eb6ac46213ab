"""Objectives without labels, together with crops, TFDS, hard examples and users' own code."""

import jax
import numpy as np
import pytest

import vit_jax
from tests.data.test_crops import CROPS, views_of, wide  # noqa: F401
from tests.support import ROOT, assert_close, last_state, tiny_config
from tests.test_own_methods import LAYOUT
from tests.test_own_parts import SGD
from vit_jax.data.sources import tfds_download
from vit_jax.messages import InputError
from vit_jax.training.build import prepare

DINO = ROOT / "examples" / "dino.py"


def test_each_of_a_tasks_views_has_a_crop_of_its_own(wide):  # noqa: F811
    keys = CROPS | {"task": "simclr", "augment.flip": "none"}
    found = views_of(prepare(tiny_config(wide, keys)), range(4))
    assert not np.array_equal(found[0]["pixels"], found[0]["second_pixels"])
    for name in ("pixels", "second_pixels"):
        assert max(views[name][..., 0].max() for views in found) > 200


def test_labels_keep_their_images_beside_another_dataset(tmp_path, monkeypatch):
    tfds = tfds_download.import_tfds()
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
    for name, shift in (("first", 0), ("second", 100)):
        rows = [
            (n, {"image": np.full((8, 8, 3), shift + n, "u1"), "label": n % 2}) for n in range(20)
        ]
        tfds.dataset_builders.store_as_tfds_dataset(
            name, "1.0.0", tfds.features.FeaturesDict(features), {"train": rows}, data_dir=tmp_path
        )
    keys = {"task": "semi_supervised", "data.unlabelled": "tfds:second"}
    train = prepare(tiny_config("tfds:first", keys)).data.splits["train"]
    levels = train.pixels(np.arange(len(train)))[:, 0, 0, 0].astype(int)
    np.testing.assert_array_equal(train.labels, np.where(levels < 100, levels % 2, -1))
    assert (len(levels), sum(levels >= 100)) == (38, 20)


def test_hard_examples_are_refused_as_simclr_has_no_loss_for_one_image(colours):
    with pytest.raises(InputError, match=r"train\.candidates"):
        prepare(tiny_config(colours, {"train.candidates": 2, "task": "simclr"}))


@pytest.mark.slow
def test_dino_gives_one_result_in_any_layout_and_has_a_report(cli, colours, tmp_path):
    keys = SGD | {"task": f"{DINO}:Dino", "train.ema_decay": 0.9, "train.epochs": 1}
    keys |= {"model.positions": "sincos", "init.positions": "random", "model.patch_size": 2}
    keys |= {"model.pool": "mean"}  # Untrained class tokens are so alike that rounding takes over.
    for name, layout in (("one", {}), ("many", LAYOUT)):
        vit_jax.train(tiny_config(colours, keys | layout), tmp_path / name)
    assert_close(last_state(tmp_path / "one"), last_state(tmp_path / "many"), 1e-4)
    assert cli("report", tmp_path / "one", f"--code={DINO}", f"--out={tmp_path}/a.html")[0] == 0
    assert "Crop 4" in (tmp_path / "a.html").read_text()
    run = prepare(tiny_config(colours, keys))
    views = jax.eval_shape(run.augment, jax.random.key(0), run.loader.sample(np.arange(2)))
    assert [views[f"{n}_images"].shape[1] for n in range(4)] == [8, 8, 6, 6]
    with pytest.raises(InputError, match="positions that fit any size"):
        prepare(tiny_config(colours, keys | {"model.positions": "learned"}))
