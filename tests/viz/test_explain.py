import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

from tests.support import random_variables
from vit_jax.inference import Classifier
from vit_jax.messages import InputError
from vit_jax.models import ConvStem, ResNet, ViT, specs
from vit_jax.viz import attention
from vit_jax.workdir.metadata import Metadata

PIXELS = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8)


def random_model(module):
    variables = random_variables(module, np.zeros((1, 8, 16, 3), "f"), train=False)
    metadata = Metadata("classification", specs.to_spec(module), {"size": [8, 16]}, ["a", "b"])
    return Classifier(module, flatten_dict(variables, sep="/"), metadata)


def test_rollout_of_two_layers_by_hand():
    first = [[[0, 1], [0, 1]], [[1, 0], [0, 1]]]  # Two heads, whose mean is [[.5, .5], [0, 1]].
    second = [[[0, 1], [1, 0]]] * 2
    # With the residual path: [[.5, .5], [.5, .5]] after [[.75, .25], [0, 1]].
    np.testing.assert_allclose(attention.rollout(np.array([first, second])), [[0.375, 0.625]] * 2)


def test_attention_distance_by_hand():
    to_the_first_patch = np.tile(
        [0.5, 0.5, 0, 0], (1, 1, 4, 1)
    )  # The rest goes to the class token.
    seen = attention.ImageAttention(to_the_first_patch, np.eye(4)[0], (1, 3))
    assert attention.mean_distance(seen, stride=4).tolist() == [[(0 + 4 + 8) / 3]]


def test_a_distilled_hybrid_has_maps_whose_evidence_adds_up():
    vit = ViT(2, patch_size=2, width=8, depth=2, num_heads=2, distill_token=True, pool="mean")
    model = random_model(vit.clone(stem=ConvStem((4,), (0,))))
    (seen,) = attention.image_attention(model, PIXELS[None])
    assert (seen.weights.shape, seen.grid) == ((2, 2, 9, 9), (2, 4))
    np.testing.assert_allclose(seen.weights.sum(-1), 1, atol=1e-5)

    images = np.stack([PIXELS / 127.5 - 1, 0 * PIXELS]).astype("f")
    logits = jax.jit(lambda x: model.module.apply(model.variables, x, train=False))(images)
    real, blank = np.array(logits) @ [-1, 1]
    assert attention.class_map(model, PIXELS[None], [1]).sum() == pytest.approx(
        real - blank, abs=0.01
    )


def test_a_model_without_attention_says_so():
    with pytest.raises(InputError, match="ResNet, which has no attention"):
        attention.image_attention(random_model(ResNet(2, ConvStem((4,), (0,)))), PIXELS[None])


def test_the_command_draws_and_refuses(cli, trained, colours, tmp_path):
    command = ("explain", trained, colours / "test/red/0.png", f"--out={tmp_path}/a.png")
    assert "Choose from 0 to 0" in cli(*command, "--layer=1")[2]
    assert "Choose from:\n  blue" in cli(*command, "--label=pink")[2]
    assert cli(*command, "--label=RED")[0] == 0
    assert np.asarray(Image.open(tmp_path / "a.png")).std() > 20


def test_the_picture_itself_is_never_overwritten(cli, trained, colours, tmp_path):
    picture = shutil.copy(colours / "test/red/0.png", tmp_path)
    status, _, err = cli("explain", trained, picture, f"--out={tmp_path}/./0.png")
    assert (status, Image.open(picture).size) == (2, (8, 8))
    assert "would overwrite the picture" in err
