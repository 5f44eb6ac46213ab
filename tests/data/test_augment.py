import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from vit_jax.data import randaugment
from vit_jax.data.augment import Augmentation

OFF = Augmentation(0, "none", 0, 9.0, 0.0, 0.0, 0.0, "black_noise")


def photo(side):
    """Smooth shapes with grain, in less than the full range."""
    random = np.random.default_rng(side)
    coarse = Image.fromarray(random.integers(40, 230, (5, 5, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((side, side), Image.Resampling.BILINEAR))
    return (smooth + random.integers(-15, 15, smooth.shape)).astype(np.uint8)


def enhance(kind):
    return lambda image, level: kind(image).enhance(1 + 0.9 * level)


PILLOW = {
    "brightness": enhance(ImageEnhance.Brightness),
    "colour": enhance(ImageEnhance.Color),
    "contrast": enhance(ImageEnhance.Contrast),
    "sharpness": enhance(ImageEnhance.Sharpness),
    "posterize": lambda image, level: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    "solarize": lambda image, level: ImageOps.solarize(image, 256 * (1 - abs(level))),
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
}


@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize("op", randaugment.COLOUR_OPS, ids=lambda op: op.__name__)
def test_colour_operations_match_pillow(op, side):
    pixels, jitted = photo(side), jax.jit(op)
    for level in (-1.0, -0.3, 0.5, 1.0):
        expected = PILLOW[op.__name__](Image.fromarray(pixels), level)
        np.testing.assert_allclose(jitted(np.float32(pixels), level), np.asarray(expected), atol=2)


def test_each_operation_starts_at_the_identity_and_grows_with_its_level():
    # Ramps, since an image that repeats itself comes back into register as it moves.
    down, across = np.indices((32, 32)) * 7 + np.random.default_rng(0).integers(
        30, size=(2, 32, 32)
    )
    pixels, warp = np.float32(np.dstack([down, across, down])), jax.jit(randaugment.warp)
    ops = [jax.jit(op) for op in randaugment.COLOUR_OPS[:6]]
    ops += [lambda x, level, axis=axis: warp(x, level * axis) for axis in np.eye(5, dtype="f")]
    for op in ops:
        changes = [np.abs(op(pixels, level) - pixels).mean() for level in (0.0, 0.25, 0.5, 1.0)]
        assert changes[0] == 0
        assert changes == sorted(set(changes))


def test_rotation_matches_pillow():
    pixels = photo(32)
    expected = Image.fromarray(pixels).rotate(30, Image.Resampling.BILINEAR)
    actual = jax.jit(randaugment.warp)(np.float32(pixels), np.float32([1, 0, 0, 0, 0]))
    np.testing.assert_allclose(actual[8:-8, 8:-8], np.asarray(expected)[8:-8, 8:-8], atol=2)


def augmented(images, visits=0, **options):
    """200 copies of the images, which are of classes 0, 1, ... in turn."""
    batch = np.resize(images, (200, *images[0].shape))
    targets = np.resize(np.eye(len(images), dtype="f"), (200, len(images)))
    keys = jax.random.split(jax.random.key(0), 200)
    augment = jax.jit(dataclasses.replace(OFF, **options).__call__)
    return jax.device_get(augment(keys, batch, targets, jnp.full(200, visits)))


def test_crop_and_flip_give_every_window_and_nothing_else():
    pixels = photo(8)
    padded = np.pad(pixels, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = {view.tobytes() for window in windows for view in (window, window[:, ::-1])}
    images, _ = augmented([pixels], crop_padding=1, flip="random")
    assert {image.astype(np.uint8).tobytes() for image in images} == expected


@pytest.mark.parametrize(("columns", "turns"), [(8, (0, 1, 2, 3)), (5, (0, 2))])
def test_dihedral_flips_give_every_symmetry(columns, turns):
    pixels = photo(8)[:, :columns]
    expected = {np.rot90(x, n).tobytes() for x in (pixels, pixels[:, ::-1]) for n in turns}
    augment = jax.jit(dataclasses.replace(OFF, flip="dihedral").__call__)
    batch, keys = np.stack([pixels] * 200), jax.random.split(jax.random.key(0), 200)
    images, _ = jax.device_get(augment(keys, batch, np.zeros(200), np.zeros(200)))
    assert {image.astype(np.uint8).tobytes() for image in images} == expected


def test_flips_alternate_by_visit():
    pixels = photo(8)
    assert (augmented([pixels], 4, flip="alternate")[0] == pixels).all()
    assert (augmented([pixels], 5, flip="alternate")[0] == pixels[:, ::-1]).all()


@pytest.mark.parametrize("kind", ["mixup_alpha", "cutmix_alpha"])
def test_labels_are_mixed_as_the_pixels_are(kind):
    black = np.zeros((8, 12, 3), np.uint8)
    images, targets = augmented([black, black + 255], **{kind: 1.0})
    np.testing.assert_allclose(targets[:, 1], images.mean((1, 2, 3)) / 255, atol=1e-5)
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-6)
    assert targets[::2, 0].std() > 0.2
    assert np.isin(images, (0, 255)).all() == (kind == "cutmix_alpha")


def test_erasing_and_randaugment_change_their_share_of_images():
    pixels = photo(16)
    erased = (augmented([pixels], erase_probability=0.25)[0] != pixels).any(-1).mean((1, 2))
    assert (erased > 0).mean() == pytest.approx(0.25, abs=0.08)
    assert 0.2 < erased.max() < 0.4
    images, _ = augmented([pixels], randaugment_ops=2)
    assert (images != pixels).any((1, 2, 3)).mean() == pytest.approx(0.75, abs=0.08)
    assert 0 <= images.min() < images.max() < 255.01


def test_the_mirror_grey_fill_mirrors_the_edges_and_erases_to_grey():
    pixels = photo(8)
    padded = np.pad(pixels, ((1, 1), (1, 1), (0, 0)), "reflect")
    expected = {padded[i : i + 8, j : j + 8].tobytes() for i in range(3) for j in range(3)}
    images, _ = augmented([pixels], crop_padding=1, fill="mirror_grey")
    assert {image.astype(np.uint8).tobytes() for image in images} == expected
    images, _ = augmented([pixels], erase_probability=1.0, fill="mirror_grey")
    assert set(images[images != pixels]) == {128}
