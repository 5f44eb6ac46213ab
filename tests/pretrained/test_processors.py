"""Each family's preprocessing, on wide and tall images."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.messages import InputError
from vit_jax.pretrained import timm
from vit_jax.pretrained.processor import in_whole_patches, read_preprocessing

IMAGENET, HALF = (0.485, 0.456, 0.406), (0.5, 0.5, 0.5)


def noise(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


def read(folder, kind, side, options=None):
    if options:
        (folder / "preprocessor_config.json").write_text(json.dumps(options))
    return read_preprocessing(folder, kind, (side, side), "it")


@pytest.mark.parametrize(
    ("kind", "options", "resized", "box"),
    [
        ("clip", {}, (48, 24), (16, 4, 32, 20)),
        ("dinov2", {}, (48, 24), (16, 4, 32, 20)),
        ("vit", {"feature_extractor_type": "CLIPFeatureExtractor"}, (48, 24), (16, 4, 32, 20)),
        ("deit", {}, (24, 24), (4, 4, 20, 20)),
        ("vit", {}, (24, 24), (0, 0, 24, 24)),
        ("siglip", {}, (24, 24), (0, 0, 24, 24)),
    ],
)
def test_a_size_of_one_number_means_what_its_processor_says(kind, options, resized, box, tmp_path):
    fit = read(tmp_path, kind, 16, options | {"size": 24, "crop_size": 16, "resample": 3}).fit
    image = noise(80, 40)
    np.testing.assert_array_equal(fit(image), image.resize(resized, Image.BICUBIC).crop(box))


@pytest.mark.parametrize(
    ("kind", "side", "geometry", "mean"),
    [
        ("vit", 384, (384, "squash", 1, "bilinear"), HALF),
        ("vit_mae", 224, (224, "squash", 1, "bilinear"), IMAGENET),
        ("deit", 224, (224, "squash", 0.875, "bicubic"), IMAGENET),
        ("dinov2", 518, (224, "crop", 0.875, "bicubic"), IMAGENET),
        ("dinov2_with_registers", 518, (224, "crop", 0.875, "bicubic"), IMAGENET),
        ("dinov3_vit", 224, (224, "squash", 1, "bilinear"), IMAGENET),
        ("clip", 336, (336, "crop", 1, "bicubic"), (0.48145466, 0.4578275, 0.40821073)),
        ("siglip", 256, (256, "squash", 1, "bicubic"), HALF),
    ],
)
def test_without_a_file_each_family_gets_its_own_defaults(kind, side, geometry, mean, tmp_path):
    found = read(tmp_path, kind, side)
    assert found.geometry == Preprocessing((geometry[0],) * 2, *geometry[1:])
    assert found.mean == pytest.approx(mean)


@pytest.mark.parametrize(
    "options",
    [
        {"image_processor_type": "ConvNextImageProcessor"},
        {"size": {"shortest_edge": 16, "longest_edge": 20}},
        {"size": 16, "crop_size": 20},
        {"size": {"height": 20, "width": 40}, "crop_size": 16},
        {"do_resize": False},
        {"do_center_crop": False},
    ],
)
def test_a_processor_that_we_cannot_reproduce_is_refused(options, tmp_path):
    with pytest.raises(InputError, match="cannot reproduce the image processor"):
        read(tmp_path, "dinov2", 16, options)


def test_pixels_beyond_the_last_patch_are_cut_and_not_squeezed_in(tmp_path):
    fit, image = in_whole_patches(read(tmp_path, "siglip", 384), 14).fit, noise(90, 50)
    expected = image.resize((384, 384), Image.BICUBIC).crop((0, 0, 378, 378))
    np.testing.assert_array_equal(fit(image), expected)


@pytest.mark.slow
def test_preprocessing_matches_transformers_and_timm(tmp_path, peer_python):
    sizes = [(500, 333), (333, 500), (227, 224), (224, 231), (224, 224), (50, 97), (641, 203)]
    images = {f"{width}x{height}": noise(width, height) for width, height in sizes}
    for name, image in images.items():
        image.save(tmp_path / f"{name}.png")
    subprocess.run([peer_python, ROOT / "tests/peers/library_processors.py", tmp_path], check=True)
    folders = sorted(tmp_path.glob("*/"))
    assert len(folders) == 110
    for folder in folders:
        config, kind = json.loads((folder / "config.json").read_text()), folder.name.split("-")[0]
        outputs = dict(np.load(folder / "expected.npz"))
        if kind == "timm":
            ours = timm._preprocessing(config, tuple(config["input_size"][1:]), "it")
        else:
            ours = read(folder, kind, len(outputs["224x224"]))
        # DINOv3's processor resizes in floats. Pillow rounds to a level after each direction.
        levels = 1.01 if kind == "dinov3_vit" else 0.01
        for name, expected in outputs.items():
            theirs = 255 * (expected * ours.std + ours.mean)
            message = f"{folder.name}, {name}"
            np.testing.assert_allclose(ours.fit(images[name]), theirs, 0, levels, err_msg=message)
