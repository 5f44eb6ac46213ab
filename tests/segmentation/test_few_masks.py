"""With few masks, a frozen segmenter also trains on crops, a window at a time."""

import dataclasses
import types

import numpy as np
import pytest
from sklearn.metrics import jaccard_score

from tests.segmentation.test_segmentation import SCRATCH, write_paintings
from tests.support import assert_equal, tiny_config
from vit_jax.data.loader import Sampler
from vit_jax.segmentation import few_masks
from vit_jax.training.build import prepare

PATCH = 2


@dataclasses.dataclass
class PixelsAsFeatures:
    """Stands for a backbone: each patch's features are its first pixel."""

    images: object
    streamed = False

    def __getitem__(self, row):
        pixels = self.images[row]["pixels"]
        label = self.images.label(row)
        return {"features": pixels[::PATCH, ::PATCH], "label": label, "size": pixels.shape[:2]}


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    paintings = write_paintings(tmp_path_factory.mktemp("paintings"))
    experiment = prepare(tiny_config(paintings, SCRATCH | {"data.image_size": "48x72"}))
    views = few_masks._with_views(experiment.data.splits["train"], crops_each=3)
    sampler = Sampler(views.labels, batch_size=len(views), seed=0)
    loader = few_masks.WindowLoader(PixelsAsFeatures(views), experiment.task.collate, sampler)
    return types.SimpleNamespace(views=views, loader=loader)


def test_each_crop_has_its_own_place_in_the_cache(few):
    assert len(set(few.views.hashes.tolist())) == len(few.views) == 4 * 12


def test_a_window_of_a_crop_has_the_part_of_the_mask_that_lies_under_it(few):
    batch = few.loader.batch(0, np.arange(48))
    assert batch["features"].shape == (48, few_masks.WINDOW, few_masks.WINDOW, 3)
    targets = batch["targets"][:, ::PATCH, ::PATCH]
    assert (2 - batch["features"].argmax(axis=-1) == targets)[targets >= 0].mean() > 0.98


def test_a_window_follows_from_the_step_whoever_cuts_it(few):
    whole = few.loader.batch(5, np.arange(48))
    assert_equal(few.loader.batch(5, np.arange(24, 48))["targets"], whole["targets"][24:])


def test_the_dice_loss_of_sure_predictions_is_1_minus_the_miou():
    true, predicted = np.random.default_rng(0).integers(3, size=(2, 1, 6, 8))
    true[0, 0] = 3  # These pixels have no label.
    one_hot = np.eye(4, 3, dtype=np.float32)
    miou = jaccard_score(true[0, 1:].ravel(), predicted[0, 1:].ravel(), average="macro")
    loss = few_masks.dice_loss(one_hot[predicted], one_hot[true])
    assert loss.tolist() == pytest.approx([1 - miou], abs=1e-5)
