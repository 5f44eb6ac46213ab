import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

from tests.support import random_variables
from vit_jax.inference import Classifier
from vit_jax.inference.evidence import evidence_in
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.models import ConvStem, ResNet, ViT
from vit_jax.tasks import Classification
from vit_jax.viz import attention
from vit_jax.workdir import modules as specs
from vit_jax.workdir.metadata import Metadata

PIXELS = np.random.default_rng(0).integers(256, size=(8, 16, 3), dtype=np.uint8)


def random_model(module):
    variables = random_variables(module, np.zeros((1, 8, 16, 3), "f"), train=False)
    names = ["a", "b"] if getattr(module, "num_classes", 2) else []
    metadata = Metadata("classification", specs.to_spec(module), {"size": [8, 16]}, names)
    return Classifier(
        module, flatten_dict(variables, sep="/"), metadata, Classification(names=["a", "b"])
    )


def test_rollout_of_two_layers_by_hand():
    first = [[[0, 1], [0, 1]], [[1, 0], [0, 1]]]  # Two heads, whose mean is [[.5, .5], [0, 1]].
    second = [[[0, 1], [1, 0]]] * 2
    # With the residual path: [[.5, .5], [.5, .5]] after [[.75, .25], [0, 1]].
    np.testing.assert_allclose(attention.rollout(np.array([first, second])), [[0.375, 0.625]] * 2)


def test_attention_distance_by_hand():
    to_the_first_patch = np.tile(
        [0.5, 0.5, 0, 0], (1, 1, 4, 1)
    )  # The rest goes to the class token.
    seen = attention.ImageAttention(to_the_first_patch, np.eye(4)[0], np.array([[1, 2, 3]]))
    assert attention.mean_distance(seen, stride=4).tolist() == [[(0 + 4 + 8) / 3]]


def test_a_distilled_hybrid_has_maps_whose_evidence_adds_up():
    vit = ViT(2, patch_size=2, width=8, depth=2, num_heads=2, distill_token=True, pool="mean")
    model = random_model(vit.clone(stem=ConvStem((4,), (0,))))
    (seen,) = attention.image_attention(model, PIXELS[None])
    assert (seen.weights.shape, seen.patches.shape) == ((2, 2, 9, 9), (2, 4))
    np.testing.assert_allclose(seen.weights.sum(-1), 1, atol=1e-5)

    images = np.stack([PIXELS / 127.5 - 1, 0 * PIXELS]).astype("f")
    logits = jax.jit(lambda x: model.module.apply(model.variables, x, train=False))(images)
    real, blank = np.array(logits) @ [-1, 1]
    found = evidence_in(model, PIXELS)
    assert found.maps[1].sum() == pytest.approx(real - blank, abs=0.02)


class Corner(nn.Module):
    """For class b by the top left corner's brightness, and against by the bottom right's."""

    @nn.compact
    def __call__(self, images, *, train):
        lead = 3 * images[:, 0, 0, 0] - images[:, -1, -1, 0]
        return jnp.stack([0 * lead, lead], axis=-1) + 0 * self.param(
            "x", lambda _: jnp.ones((1, 1))
        )


def test_evidence_peaks_where_the_model_looks():
    found = evidence_in(random_model(Corner()), np.full_like(PIXELS, 255)).maps
    assert (found[1].argmax(), found[1].argmin()) == (0, found[1].size - 1)
    assert found[1].sum() == pytest.approx(2, abs=0.02)
    np.testing.assert_allclose(found[0], -found[1], atol=1e-6)


class WithRegisters(ViT):
    """One more token in front of the patches, and two behind them."""

    @nn.compact
    def embed(self, images, *, train):
        x = super().embed(images, train=train)
        extra = self.param("extra", nn.initializers.normal(1), (1, 3, self.width))
        extra = jnp.tile(extra, (len(x), 1, 1))
        return jnp.concatenate([x[:, :1], extra[:, :1], x[:, 1:], extra[:, 1:]], axis=1)


def test_the_patches_are_found_among_extra_tokens():
    model = random_model(WithRegisters(2, patch_size=4, width=8, depth=1, num_heads=2))
    (seen,) = attention.image_attention(model, PIXELS[None])
    assert seen.patches.tolist() == [[2, 3, 4, 5], [6, 7, 8, 9]]
    expected = (seen.weights[0].mean(axis=0)[0, 2:10] / 2).reshape(2, 4)
    np.testing.assert_allclose(seen.on_grid(attention.rollout(seen.weights)), expected, 1e-5)


def test_a_model_without_attention_says_so():
    with pytest.raises(attention.NoAttention, match="ResNet has no attention"):
        attention.image_attention(random_model(ResNet(2, ConvStem((4,), (0,)))), PIXELS[None])


@pytest.mark.parametrize(
    ("flag", "choices"),
    [("--layer=1", "Choose from 0 to 0"), ("--label=pink", "Choose from:\n  blue")],
)
def test_a_wrong_choice_gets_the_right_ones(cli, trained, colours, tmp_path, flag, choices):
    image = colours / "test/red/0.png"
    assert choices in cli("explain", trained, image, f"--out={tmp_path}/a.png", flag)[2]


def test_the_command_draws_a_figure(cli, trained, colours, tmp_path):
    image = colours / "test/red/0.png"
    assert cli("explain", trained, image, f"--out={tmp_path}/a.png", "--label=RED")[0] == 0
    assert np.asarray(Image.open(tmp_path / "a.png")).std() > 20


def test_the_image_itself_is_never_overwritten(cli, trained, colours, tmp_path):
    image = shutil.copy(colours / "test/red/0.png", tmp_path)
    status, _, err = cli("explain", trained, image, f"--out={tmp_path}/./0.png")
    assert (status, Image.open(image).size) == (2, (8, 8))
    assert "explain will not replace it" in err


@pytest.mark.slow
def test_only_the_evidence_is_measured_in_the_faster_precision(
    cli, trained, colours, tmp_path, monkeypatch
):
    monkeypatch.setattr("vit_jax.inference.loader.resolved_precision", {"auto": "bfloat16"}.get)
    passes = {}
    run = ImageRunner.run

    def recorded(runner, pick, pixels, title=None):
        passes[title] = runner.precision
        return run(runner, pick, pixels, title)

    monkeypatch.setattr(ImageRunner, "run", recorded)
    image = colours / "test/red/0.png"
    assert cli("explain", trained, image, "--label=red", f"--out={tmp_path}/figure.png")[0] == 0
    assert passes == {"Evidence": "bfloat16", None: "float32"}
