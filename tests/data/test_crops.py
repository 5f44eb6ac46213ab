"""Random crops come from the whole image, at its own resolution."""

import io

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import vit_jax
from tests.support import assert_equal, ctrl_c_at, last_state, save, scene, tiny_config
from vit_jax.data.cropping_loader import CroppingLoader
from vit_jax.data.crops import RandomCrop
from vit_jax.data.decoding import DecodeOptions, read_image
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.training.build import prepare

CROPS = {"augment.crop_area": 0.05, "augment.crop_padding": 0}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Only the sides of these images are red. The middle square has no red at all."""
    root = tmp_path_factory.mktemp("wide")
    for number in range(24):
        pixels = np.array(scene(number).resize((64, 32)))
        pixels[..., 0] = 255 * (np.abs(np.arange(64) - 31.5) > 24)
        split = "train" if number < 20 else "test"
        save(Image.fromarray(pixels), root / split / "ab"[number % 2] / f"{number}.png")
    return root


def views_of(experiment, steps):
    loader, indices = experiment.loader, experiment.step.indices
    views = jax.jit(experiment.augment)
    return [views(jax.random.key(n), loader.batch(n, indices)) for n in steps]


@pytest.mark.parametrize("keys", [CROPS, {"augment.crop_padding": 1}])
def test_training_sees_the_sides_that_evaluation_cuts_off(wide, keys):
    experiment = prepare(tiny_config(wide, keys))
    assert experiment.data.splits["train"].array[..., 0].max() < 30
    assert max(x["pixels"][..., 0].max() for x in views_of(experiment, range(4))) > 200


def test_a_crop_follows_from_the_seed_and_the_step_whichever_host_cuts_it(wide):
    first, second = (prepare(tiny_config(wide, CROPS)).loader for _ in range(2))
    whole = first.batch(3, np.arange(10))["pixels"]
    assert_equal(second.batch(3, np.arange(5, 10))["pixels"], whole[5:])
    other = prepare(tiny_config(wide, CROPS | {"seed": 1})).loader
    assert not np.array_equal(other.batch(3, np.arange(10))["pixels"], whole)


@pytest.mark.slow
def test_a_run_resumes_with_the_kind_of_crops_that_it_began_with(wide, tmp_path):
    config = tiny_config(wide, CROPS)
    vit_jax.train(config, tmp_path / "straight")
    with ctrl_c_at(3):
        vit_jax.train(config, tmp_path / "run")
    assert isinstance(prepare(config, workdir=tmp_path / "run").loader, CroppingLoader)
    vit_jax.train(config, tmp_path / "run")
    assert_equal(last_state(tmp_path / "run"), last_state(tmp_path / "straight"))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_decoding_only_the_needed_part_gives_the_crop_of_the_whole(options):
    scene(0, 400).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=95, **options)
    whole = Image.open(file).convert("RGB")
    # The second is decoded at a smaller scale, and its box is rounded to those coarser pixels.
    for side, levels in ((224, 1), (32, 4)):
        crop = RandomCrop(Preprocessing((side, side), interpolation="bilinear"), 0.05)
        for draws in np.random.default_rng(0).random((20, 4)).tolist():
            part = read_image(
                io.BytesIO(file.getvalue()), DecodeOptions(needed=crop.needs([draws]))
            )
            box = crop.box(whole.size, draws)
            expected = whole.resize((side, side), Image.Resampling.BILINEAR, box)
            assert np.abs(crop.cut(part, draws) - np.asarray(expected, int)).mean() < levels


@pytest.mark.slow
def test_the_crops_of_the_imagenet_recipe_are_distributed_as_tensorflows():
    from vit_jax.tensorflow import import_tensorflow

    tf, keys = import_tensorflow(), vit_jax.load_config("imagenet_vit_s16").augment
    crop = RandomCrop(Preprocessing((224, 224)), keys.crop_area, keys.crop_uniform)
    tf.random.set_seed(0)
    for width, height in ((500, 375), (333, 500)):
        theirs = [
            tf.image.sample_distorted_bounding_box(
                (height, width, 3),
                tf.zeros((0, 0, 4)),
                area_range=(0.05, 1.0),
                min_object_covered=0,
                use_image_if_no_bounding_boxes=True,
            )[1][1::-1]
            for _ in range(2000)
        ]
        boxes = np.array(
            [crop.box((width, height), x) for x in np.random.default_rng(0).random((2000, 4))]
        )
        ours, theirs = boxes[:, 2:] - boxes[:, :2], np.array(theirs)
        for measure in (lambda x: x[:, 0] * x[:, 1], lambda x: x[:, 0] / x[:, 1]):
            assert stats.ks_2samp(measure(ours), measure(theirs)).statistic < 0.05
