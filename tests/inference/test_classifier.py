import json

import numpy as np
import orbax.checkpoint as ocp
import pytest
from PIL import Image

import vit_jax
from vit_jax.data.decoding import read_image
from vit_jax.messages import InputError


@pytest.fixture(scope="module")
def model(trained):
    return vit_jax.load(trained)


def test_every_form_of_one_image_gives_one_prediction(model, colours):
    path = colours / "test/green/0.png"
    pixels = np.asarray(Image.open(path))
    expected = model.predict(path)
    assert expected.labels[0] == "green"
    assert sum(expected.probabilities) == pytest.approx(1)
    rgba = np.dstack([pixels, np.full((8, 8), 255, np.uint8)])
    for form in (str(path), Image.open(path), pixels, pixels / 255, pixels.astype(int), rgba):
        assert model.predict(form) == expected
    for batch in ([path, pixels], np.stack([pixels] * 2)):
        assert model.predict(batch)[1].probabilities == pytest.approx(
            expected.probabilities, abs=1e-5
        )
    assert model.predict([]) == []


def test_a_photo_gives_one_prediction_however_the_camera_was_held(model, tmp_path):
    # Flat blocks of 8x8 pixels, which JPEG stores alike in any order.
    blocks = np.random.default_rng(0).integers(256, size=(2, 3, 3), dtype=np.uint8)
    upright = Image.fromarray(blocks).resize((24, 16), Image.Resampling.NEAREST)
    turns = ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90"]
    turns += ["TRANSVERSE", "ROTATE_270"]
    for number, stored in enumerate(
        [upright, *(upright.transpose(Image.Transpose[t]) for t in turns)], 1
    ):
        exif = Image.Exif()
        exif[0x0112] = number
        stored.save(tmp_path / f"{number}.jpg", exif=exif, subsampling=0)
    first, *others = (model.predict(file) for file in tmp_path.iterdir())
    assert others == [first] * 7
    assert model.predict(read_image(tmp_path / "6.jpg")) == first  # It is not turned twice.


def test_embed_gives_what_the_head_reads(model, colours):
    paths = sorted((colours / "test/red").iterdir())
    features, head = model.embed(paths), model.variables["params"]["head"]
    assert (features.shape, model.embed(paths[0]).shape) == ((4, 16), (16,))
    exps = np.exp(features[0] @ head["kernel"] + head["bias"])
    assert model.predict(paths[0]).probabilities[0] == pytest.approx(exps.max() / exps.sum(), 1e-5)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), "channels-first"),
        (np.zeros((2, 3, 8, 8), np.uint8), "channels-first"),
        (np.zeros((5, 8, 8), np.uint8), "is not an image"),
        (np.full((8, 8, 3), 200.0), "floats from 0 to 1"),
        (np.full((8, 8, 3), -0.5), "floats from 0 to 1"),
        (np.full((8, 8, 3), np.nan), "floats from 0 to 1"),
    ],
)
def test_arrays_are_never_misread(model, array, message):
    with pytest.raises(InputError, match=message):
        model.predict(array)


@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_checkpoint_is_refused(workdir, damage):
    # Every file, since some are never read, and which ones differs from save to save.
    for file in (workdir / "checkpoints/12/model").rglob("d/*"):
        data = bytearray(file.read_bytes())
        data[len(data) // 3] ^= 1
        file.write_bytes(data if damage == "flip" else data[:100])
    with pytest.raises(InputError, match="checkpoints/12 is damaged"):
        vit_jax.load(workdir)


def test_a_flipped_bit_that_orbax_cannot_see_is_refused(workdir):
    folder = workdir / "checkpoints/12/model"
    with ocp.StandardCheckpointer() as orbax:
        weights = orbax.restore(folder)
        weights["params"]["head"]["bias"].view(np.uint8)[0] ^= 1
        orbax.save(folder, weights, force=True)
    with pytest.raises(InputError, match=r"checkpoints/12 is damaged \(its checksum is wrong"):
        vit_jax.load(workdir)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "in format 99"),
        ({"class_names": ["red", "green", "blue"]}, "checksum is wrong"),
        ({"padding": " " * 2**24}, "limit of 16 MiB"),
    ],
    ids=["newer", "edited", "huge"],
)
def test_bad_metadata_is_refused(workdir, change, message):
    file = workdir / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        vit_jax.load(workdir)
