"""A model that was trained on 8-bit images meets the same images as 12 bits in 16."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import vit_jax
from tests.support import assert_close


@pytest.fixture(scope="module")
def deep(colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    for file in colours.glob("test/*/*.png"):
        values = np.rint(np.asarray(Image.open(file)) * (4095 / 255)).astype(np.uint16)
        (folder / file.parent.name).mkdir(exist_ok=True)
        tifffile.imwrite(folder / file.parent.name / f"{file.stem}.tif", values, photometric="rgb")
    return folder


@pytest.mark.parametrize("command", ["predict", "evaluate", "embed"])
def test_a_command_refuses_them_until_it_is_given_the_depth(command, trained, deep, tmp_path, cli):
    inputs = {
        "predict": [deep],
        "evaluate": [f"--data={deep}"],
        "embed": [deep, f"--out={tmp_path}/features.npz"],
    }[command]
    status, out, err = cli(command, trained, *inputs)
    assert (status, "--bit-depth=12" in out + err) == (2, True)
    assert cli(command, trained, *inputs, "--bit-depth=12")[0] == 0


def test_at_their_depth_they_get_the_answers_of_the_originals(trained, colours, deep, cli):
    out = cli("predict", trained, deep / "red/0.tif", "--bit-depth=12", "--json")[1]
    expected = vit_jax.load(trained).predict(colours / "test/red/0.png")
    assert json.loads(out)["labels"] == expected.labels
    assert_close(json.loads(out)["probabilities"], expected.probabilities)


def test_an_upload_is_refused_until_the_model_is_given_the_depth(trained, colours, deep):
    upload = (deep / "red/0.tif").read_bytes()
    with pytest.raises(vit_jax.InputError, match="bit_depth=12"):
        vit_jax.load(trained).prepare(upload)
    pixels = vit_jax.load(trained, bit_depth=12).prepare(upload)
    np.testing.assert_array_equal(pixels, Image.open(colours / "test/red/0.png"))


def test_a_brighter_image_in_the_same_call_settles_nothing(trained, deep, tmp_path, cli):
    Image.fromarray(np.full((8, 8), 60_000, np.uint16)).save(tmp_path / "bright.png")
    out = cli("predict", trained, tmp_path / "bright.png", deep / "red/0.tif", "--json")[1]
    assert ["error" in json.loads(line) for line in out.splitlines()] == [False, True]
