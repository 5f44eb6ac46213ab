"""Attention within windows, and models whose blocks change their tokens."""

import itertools

import jax
import numpy as np
import pytest

import vit_jax
from tests.support import ROOT, assert_close, random_variables, tiny_config, tiny_flags
from vit_jax.models import Attention, ViT, Windows
from vit_jax.runtime.jaxprs import product_flops
from vit_jax.runtime.kernels import LayerOptions
from vit_jax.viz.attention import image_attention


@pytest.mark.parametrize(("before", "after", "shift"), [(0, 0, 0), (1, 2, 0), (0, 0, 1)])
def test_windows_equal_full_attention_under_their_mask(before, after, shift):
    places = [None] * before + list(itertools.product(range(4), range(5))) + [None] * after
    window = [x and ((x[0] + shift) // 3, (x[1] + shift) // 3) for x in places]
    mask = np.array([[None in (a, b) or a == b for b in window] for a in window])[None, None]
    x = jax.numpy.asarray(np.random.default_rng(0).normal(size=(2, len(places), 8)), "float32")
    variables = random_variables(Attention(8, 2), x, x, train=False)
    expected = Attention(8, 2).apply(variables, x, x, jax.numpy.asarray(mask), train=False)

    layer = Attention(8, 2, windows=Windows(3, (4, 5), before, shift))
    with LayerOptions("cpu").applied():
        assert_close(jax.jit(lambda x: layer.apply(variables, x, x, train=False))(x), expected)
    drawn, sown = layer.apply(variables, x, x, train=False, mutable="intermediates")
    assert_close(drawn, expected)
    assert ((sown["intermediates"]["attention"][0] > 0) == mask).all()


def test_the_cost_of_a_windowed_block_is_linear_in_the_tokens():
    def cost(side, depth):
        vit = ViT(2, 1, 8, depth, 2, pool="mean", positions="none", window=4, global_every=2)
        images = jax.ShapeDtypeStruct((1, side, side, 3), "float32")
        variables = random_variables(vit, images, train=False)
        return product_flops(jax.make_jaxpr(lambda x: vit.apply(variables, x, train=False))(images))

    windowed, last = ([cost(side, 2) - cost(side, 1), cost(side, 1)] for side in (16, 32))
    assert last[0] == 4 * windowed[0]
    assert last[1] > 10 * windowed[1]  # The last block is always global.


@pytest.mark.slow
def test_windows_train_from_scratch_and_on_pretrained_weights(colours, tmp_path):
    keys = {"model.depth": 2, "model.patch_size": 2, "model.positions": "rope"}
    vit_jax.train(tiny_config(colours, keys), tmp_path / "full")
    keys |= {"model.window": 3}
    assert vit_jax.train(tiny_config(colours, keys), tmp_path / "own")["test_accuracy"] == 1
    keys = {"init_from": tmp_path / "full", "data.source": colours, "data.image_size": 8}
    keys |= {"model.window": 2, "runtime.tensorboard": False}
    vit_jax.train(vit_jax.load_config("linear_probe", keys), tmp_path / "probe")
    noise = np.random.default_rng(0).integers(256, size=(1, 8, 8, 3), dtype="B")
    (seen,) = image_attention(vit_jax.load(tmp_path / "probe"), noise)
    assert [np.count_nonzero(layer[0, 1]) for layer in seen.weights] == [1 + 4, 1 + 16]


@pytest.mark.slow
def test_the_swin_example_is_drawn_on_its_first_grid(colours, tmp_path, cli):
    code, image = ROOT / "examples/swin.py", colours / "test/red/0.png"
    flags = [x for x in tiny_flags(colours, tmp_path / "run") if ".model." not in x]
    assert cli(*flags, f"--config.model.name={code}:Swin")[0] == 0
    model = vit_jax.load(tmp_path / "run", code=code)
    (seen,) = image_attention(model, model.preprocessing.noise(1))
    assert_close(seen.weights.sum(axis=-1), 1)
    # A corner sees its window of 2x2, or when that is shifted only itself. Then tokens are merged.
    assert [np.count_nonzero(layer[0, 0]) for layer in seen.weights] == [4, 1, 16, 4]
    for out in ("x.html", "x.png"):
        status, _, notes = cli(
            "explain", tmp_path / "run", image, f"--code={code}", f"--out={tmp_path / out}"
        )
        assert (status, "no attention" in notes) == (0, False)
    assert "only its answer" not in (tmp_path / "x.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_block_of_ones_own_may_drop_tokens(colours, tmp_path, cli):
    (code := tmp_path / "drop.py").write_text(
        "from vit_jax.models import EncoderBlock\n"
        "class Drop(EncoderBlock):\n"
        "    def __call__(self, x, mask=None, *, train):\n"
        "        return super().__call__(x, mask, train=train)[:, :-1]\n"
    )
    keys = {"model.block": f"{code}:Drop", "model.depth": 2}
    assert vit_jax.train(tiny_config(colours, keys), tmp_path / "run")["test_accuracy"] > 0.6
    words = tmp_path / "run", colours / "test/red/0.png", f"--code={code}"
    assert cli("explain", *words, f"--out={tmp_path}/x.html")[0] == 0


def test_a_model_is_used_at_another_size(trained, colours, tmp_path, cli):
    image = colours / "test/red/0.png"
    larger = vit_jax.load(trained, image_size=(8, 16))
    assert larger.weights["params/positions"].shape[1] == 1 + 2 * 4
    assert cli("embed", trained, image, "--image-size=8x16", f"--out={tmp_path}/x.npz")[0] == 0
    assert_close(np.load(tmp_path / "x.npz")["features"][0], larger.embed(image))
    for command in (["predict", trained, image], ["evaluate", trained]):
        status, _, message = cli(*command, "--image-size=10")
        assert (status, "multiple of 4" in message) == (2, True)
