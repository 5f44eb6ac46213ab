"""`model.norm` replaces every norm, here by Dynamic Tanh (`examples/dynamic_tanh.py`)."""

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import vit_jax
from examples.dynamic_tanh import DynamicTanh
from tests.support import ROOT, assert_close, assert_equal, ctrl_c_at, random_variables, tiny_config
from vit_jax.config.architecture import build_image_model
from vit_jax.models import ViT
from vit_jax.workdir.rebuilding import variable_shapes

FILE = ROOT / "examples" / "dynamic_tanh.py"
KEYS = {"model.norm": f"{FILE}:DynamicTanh", "model.alpha": 0.7}
IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)


def layers_with(parameter, keys):
    module = build_image_model(tiny_config("digits", keys), 3)
    names = [name.rpartition("/") for name in variable_shapes(module, (8, 8, 3))]
    return {layer for layer, _, last in names if last == parameter}


@pytest.mark.parametrize(
    ("keys", "count"), [({}, 3), ({"model.qk_norm": True, "model.pool": "attention"}, 6)]
)
def test_every_layer_norm_is_replaced(keys, count):
    layer_norms = layers_with("scale", keys)
    assert len(layer_norms) == count
    assert layers_with("alpha", keys | KEYS) == layer_norms


def test_the_last_norm_computes_dynamic_tanh():
    vit = ViT(0, 4, 8, 0, 2, norm_cls=DynamicTanh)
    variables = random_variables(vit, IMAGES, train=False)
    weights = flatten_dict(variables["params"], sep="/")
    token = weights["cls_token"][0] + weights["positions"][:, 0]
    expected = weights["norm/scale"] * np.tanh(weights["norm/alpha"] * token) + weights["norm/bias"]
    actual = jax.jit(lambda x: vit.apply(variables, x, train=False))(IMAGES[:1])
    assert_close(actual, expected)


def test_a_block_that_cannot_take_the_norm_is_refused(tmp_path):
    fields = "num_heads mlp_ratio activation norm_eps dropout drop_path layer_scale"
    lines = "".join(f"    {name}: float\n" for name in fields.split())
    (tmp_path / "mine.py").write_text(f"import flax.linen as nn\nclass X(nn.Module):\n{lines}")
    config = tiny_config("digits", KEYS | {"model.block": f"{tmp_path}/mine.py:X"})
    with pytest.raises(vit_jax.InputError, match=r"norm_cls=.*Give it those fields"):
        build_image_model(config, 3)


@pytest.fixture(scope="module")
def straight(colours, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("dynamic_tanh")
    return workdir, vit_jax.train(tiny_config(colours, KEYS), workdir)


@pytest.mark.slow
def test_the_norm_starts_at_its_key_and_learns(straight):
    alpha = vit_jax.load(straight[0], code=FILE).weights["params/norm/alpha"]
    assert 1e-3 < abs(alpha - 0.7) < 0.15


@pytest.mark.slow
def test_the_loaded_model_scores_as_it_did_in_training(straight):
    workdir, results = straight
    loss = vit_jax.load(workdir, code=FILE).evaluate()["loss"]
    assert loss == pytest.approx(results["test_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights(straight, colours, tmp_path):
    with ctrl_c_at(4):
        vit_jax.train(tiny_config(colours, KEYS), tmp_path)
    vit_jax.train(tiny_config(colours, KEYS), tmp_path)
    resumed = vit_jax.load(tmp_path, code=FILE)
    assert_equal(resumed.weights, vit_jax.load(straight[0], code=FILE).weights)
