import io
import threading

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.support import ctrl_c_at, tiny_config
from vit_jax.data.decoding import DecodeOptions, image_hash, read_image
from vit_jax.data.examples import Examples
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.threads import on_all_cores
from vit_jax.messages import UnreadableImage

FIT = Preprocessing((64, 64), crop_fraction=0.875)
WANTED = DecodeOptions(**FIT.reading)


def photograph(size=(1800, 1200), orientation=1, seed=0, **options):
    blobs = np.random.default_rng(seed).integers(256, size=(8, 12, 3), dtype=np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(blobs).resize(size).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()


def read(data, reading=WANTED):
    return read_image(io.BytesIO(data), reading)


@pytest.mark.parametrize("options", [{}, {"orientation": 6}, {"progressive": True}])
def test_a_large_one_is_read_small_and_looks_the_same(options):
    small, whole = (read(photograph(**options), reading) for reading in (WANTED, DecodeOptions()))
    assert (small.width * 8, small.height * 8) == whole.size
    assert np.abs(FIT.fit(small).astype(int) - FIT.fit(whole)).mean() < 1.5


def test_it_is_never_reduced_below_what_the_model_takes():
    for side, expected in ((300, 600), (500, 1200)):
        assert read(photograph(), DecodeOptions(side=side)).height == expected


def test_an_ordinary_one_keeps_every_pixel():
    data = photograph((1600, 1200))
    assert read(data, WANTED).tobytes() == Image.open(io.BytesIO(data)).tobytes()
    assert image_hash(read(data, WANTED)) == image_hash(Image.open(io.BytesIO(data)))


def test_its_hash_follows_what_it_shows():
    usual = image_hash(read(photograph()))
    assert (
        image_hash(read(photograph(comment="Holiday", optimize=True) + b"end", DecodeOptions()))
        == usual
    )
    assert image_hash(read(photograph(orientation=3))) != usual
    assert image_hash(read(photograph(seed=1))) != usual


def test_a_cut_one_is_still_refused():
    with pytest.raises(UnreadableImage, match="damaged"):
        read(photograph()[:-5000])


def test_large_images_are_read_on_threads_and_in_order(tmp_path):
    for seed in range(6):
        (tmp_path / f"{seed}.jpg").write_bytes(photograph((200 + seed, 200)) if seed != 3 else b"")
    examples = Examples.of_files([str(tmp_path / f"{n}.jpg") for n in range(6)])
    found = list(examples.read_each(lambda image: (image.width, threading.current_thread())))
    assert isinstance(found.pop(3), UnreadableImage)
    assert [width for width, _ in found] == [200, 201, 202, 204, 205]
    assert found[-1][1] is not threading.current_thread()


def test_threads_stay_only_a_little_ahead():
    numbers = iter(range(1000))
    assert next(on_all_cores(str, numbers, ahead=4)) == "0"
    assert next(numbers) == 5


@pytest.mark.slow
def test_a_run_on_large_ones_resumes(tmp_path):
    for seed in range(8):
        (folder := tmp_path / "data" / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{seed}.jpg").write_bytes(photograph(seed=seed))
    with ctrl_c_at(2):
        vit_jax.train(tiny_config(tmp_path / "data"), tmp_path / "run")
    results = vit_jax.train(tiny_config(tmp_path / "data"), tmp_path / "run")
    assert vit_jax.load(tmp_path / "run").evaluate()["accuracy"] == results["val_accuracy"]
