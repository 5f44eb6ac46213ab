"""Images that are not RGB keep their channels and their depth."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import vit_jax
from tests.support import assert_close, assert_equal, last_state, save, tiny_config
from vit_jax import InputError
from vit_jax.pretrained.checkpoint import with_channels
from vit_jax.training.build import prepare

NO_NOISE = {"augment.crop_padding": 0, "train.epochs": 8}


def scenes(count, channels=5, seed=0):
    """Only the last channel tells the classes apart, and by less than an 8-bit level."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    images = random.integers(20_000, 20_020, (count, 8, 8, channels)).astype(np.uint16)
    images[..., -1] += np.uint16(40) * labels[:, None, None].astype(np.uint16)
    return images, labels


def write_tiffs(root, layout):
    for split, seed, count in (("train", 0, 30), ("test", 1, 12)):
        for number, (image, label) in enumerate(zip(*scenes(count, seed=seed), strict=True)):
            (folder := root / split / str(label)).mkdir(parents=True, exist_ok=True)
            pixels = image if layout == "contig" else np.moveaxis(image, -1, 0)
            options = {"planarconfig": layout} if layout != "pages" else {"metadata": None}
            tifffile.imwrite(folder / f"{number}.tif", pixels, photometric="minisblack", **options)
    return root


@pytest.fixture(scope="module")
def banded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("banded")
    data = {"train": scenes(30), "test": scenes(12, seed=1)}
    assert vit_jax.train(tiny_config("", NO_NOISE), folder, data=data)["test_accuracy"] == 1
    return folder


@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
@pytest.mark.slow
def test_tiffs_give_what_arrays_do(layout, banded, tmp_path, cli):
    root = write_tiffs(tmp_path / "data", layout)
    vit_jax.train(tiny_config(root, NO_NOISE), tmp_path / "run")
    assert_equal(last_state(tmp_path / "run"), last_state(banded))
    status, output, _ = cli("predict", banded, root / "test/1/1.tif", "--json")
    expected = vit_jax.load(banded).predict(scenes(12, seed=1)[0][1])
    assert (status, json.loads(output)["labels"]) == (0, ["1", "0"])
    assert_close(json.loads(output)["probabilities"], expected.probabilities)


def test_an_image_with_other_channels_is_refused(banded):
    with pytest.raises(InputError, match="3 channel"):
        vit_jax.load(banded).predict(scenes(1)[0][0][..., :3])


def test_an_export_keeps_the_channels(banded, tmp_path, cli):
    image = scenes(1)[0][0]
    assert cli("export", banded, "--format=safetensors", f"--out={tmp_path}/export")[0] == 0
    assert vit_jax.load(tmp_path / "export").predict(image) == vit_jax.load(banded).predict(image)


def test_explain_draws_an_image_of_five_channels(banded, tmp_path, cli):
    image = scenes(1)[0][0]
    tifffile.imwrite(tmp_path / "x.tif", image, photometric="minisblack", planarconfig="contig")
    assert cli("explain", banded, tmp_path / "x.tif", f"--out={tmp_path}/x.html")[0] == 0


@pytest.mark.slow
def test_the_onnx_file_takes_the_channels_as_they_are(banded, tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli("export", banded, "--format=onnx", f"--out={tmp_path}/x.onnx")[0] == 0
    images, labels = scenes(4, seed=2)
    session = onnxruntime.InferenceSession(tmp_path / "x.onnx")
    assert_equal(session.run(None, {"pixels": np.float32(images)})[0].argmax(-1), labels)


def four_channels():
    return np.random.default_rng(0).integers(256, size=(20, 8, 8, 4), dtype="B"), np.arange(20) % 2


def test_a_pngs_alpha_stays_transparency(tmp_path):
    images, labels = four_channels()
    for number, image in enumerate(images):
        save(Image.fromarray(image), tmp_path / str(labels[number]) / f"{number}.png")
    assert prepare(tiny_config(tmp_path)).data.preprocessing.shape == (8, 8, 3)


def test_a_doubtful_fourth_channel_is_refused_until_the_channels_are_given():
    images, labels = four_channels()
    with pytest.raises(InputError, match=r"data\.channels=3"):
        prepare(tiny_config(""), given_data=(images, labels))
    for channels in (3, 4):
        config = tiny_config("", {"data.channels": channels})
        assert prepare(config, given_data=(images, labels)).data.preprocessing.shape[2] == channels


@pytest.mark.slow
def test_a_pretrained_patch_embedding_is_adapted_as_in_timm(trained, tmp_path):
    kernel = np.random.default_rng(0).normal(size=(4, 4, 3, 6)).astype("f")
    assert_close(with_channels(kernel, 1), kernel.sum(axis=2, keepdims=True))
    assert_close(with_channels(kernel, 5), kernel[:, :, [0, 1, 2, 0, 1]] * 3 / 5)
    keys = {"init_from": trained, "data.image_size": 8, "runtime.tensorboard": False}
    vit_jax.train(vit_jax.load_config("linear_probe", keys), tmp_path, data=scenes(30))
    before, after = (vit_jax.load(x).weights["params/patches/kernel"] for x in (trained, tmp_path))
    assert_equal(after, with_channels(before, 5))
