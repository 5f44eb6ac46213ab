import json
import math
import os
import subprocess

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.support import ROOT, assert_close, random_variables
from vit_jax.models import PRESETS, ResNet, ViT, initialization
from vit_jax.models.positions import sinusoids
from vit_jax.models.stems import ConvStem, WhitenPatches
from vit_jax.workdir import modules as specs
from vit_jax.workdir.rebuilding import from_spec

MINI = ViT(10, **PRESETS["mini"])
IMAGES = jnp.asarray(np.random.default_rng(0).normal(size=(2, 32, 32, 3)), "float32")
# Ti to L are the counts that timm publishes for these models with 1,000 classes.
COUNTS = {"mini": 809_354, "Ti": 5_717_416, "S": 22_050_664, "B": 86_567_656, "L": 304_326_632}


def count(module, side):
    images = jax.ShapeDtypeStruct((1, side, side, 3), "float32")
    shapes = jax.eval_shape(lambda x: module.init(jax.random.key(0), x, train=False), images)
    return sum(x.size for x in jax.tree.leaves(shapes["params"]))


def forward(module, variables, images=IMAGES):
    return jax.jit(lambda v, x: module.apply(v, x, train=False))(variables, images)


@pytest.mark.parametrize("size", PRESETS)
def test_parameter_counts(size):
    module, side = (MINI, 32) if size == "mini" else (ViT(**PRESETS[size]), 224)
    assert count(module, side) == COUNTS[size]


def test_the_defaults_are_vit_base():
    assert ViT() == ViT(**PRESETS["B"])


def numpy_vit(p, image, heads=4):
    """One image, with loops over patches and heads, in float64."""

    def dense(layer, x):
        return x @ layer["kernel"].reshape(x.shape[-1], -1) + layer["bias"]

    def norm(layer, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * layer["scale"] + layer["bias"]

    corners = [(i, j) for i in range(0, 32, 4) for j in range(0, 32, 4)]
    patches = np.float64([image[i : i + 4, j : j + 4].ravel() for i, j in corners])
    x = np.vstack([p["cls_token"][0], dense(p["patches"], patches)]) + p["positions"][0]
    for block in (p[f"block_{index}"] for index in range(4)):
        y, outputs = norm(block["attn_norm"], x), []
        parts = [np.hsplit(dense(block["attn"][n], y), heads) for n in ("query", "key", "value")]
        for q, k, v in zip(*parts, strict=True):
            weights = np.exp(q @ k.T / math.sqrt(q.shape[1]))
            outputs.append(weights / weights.sum(1, keepdims=True) @ v)
        x = x + dense(block["attn"]["out"], np.hstack(outputs))
        y = dense(block["mlp"]["expand"], norm(block["mlp_norm"], x))
        x = x + dense(block["mlp"]["project"], y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2)
    features = norm(p["norm"], x)[0]
    if "pre_logits" in p:
        features = np.tanh(dense(p["pre_logits"], features))
    return dense(p["head"], features)


@pytest.mark.parametrize("head", ["linear", "mlp"])
def test_logits_match_plain_numpy(head):
    module = MINI.clone(head=head)
    variables = random_variables(module, IMAGES, train=False)
    expected = np.array([numpy_vit(variables["params"], image) for image in np.asarray(IMAGES)])
    assert_close(forward(module, variables), expected, 2e-5)


@pytest.mark.slow
def test_logits_match_the_pytorch_peer(tmp_path, peer_python):
    module = MINI.clone(norm_eps=1e-5)
    variables = random_variables(module, IMAGES, train=False)
    p = variables["params"]
    state = {
        "cls": p["cls_token"],
        "positions": p["positions"],
        "images": IMAGES.transpose(0, 3, 1, 2),
    }

    def add(name, layer, join="."):
        weight = layer["scale"] if "scale" in layer else layer["kernel"].T
        state[f"{name}{join}weight"], state[f"{name}{join}bias"] = weight, layer["bias"]

    for name in ("patches", "norm", "head"):
        add(name, p[name])
    state["patches.weight"] = p["patches"]["kernel"].transpose(3, 2, 0, 1)
    for index in range(4):
        block, name = p[f"block_{index}"], f"blocks.{index}"
        parts = [block["attn"][part] for part in ("query", "key", "value")]
        add(f"{name}.self_attn.in_proj", jax.tree.map(lambda *x: np.hstack(x), *parts), join="_")
        add(f"{name}.self_attn.out_proj", block["attn"]["out"])
        add(f"{name}.norm1", block["attn_norm"])
        add(f"{name}.norm2", block["mlp_norm"])
        add(f"{name}.linear1", block["mlp"]["expand"])
        add(f"{name}.linear2", block["mlp"]["project"])
    np.savez(file := tmp_path / "state.npz", **state)
    command = [peer_python, ROOT / "benchmarks/torch_peer.py", "logits", "--file", file]
    expected = json.loads(subprocess.check_output(command, env=os.environ))["logits"]
    assert_close(forward(module, variables), np.array(expected), 2e-5)


def test_initial_values():
    module = ViT(10, patch_size=4, width=128, depth=1, num_heads=4)
    params = jax.jit(lambda: module.init(jax.random.key(0), IMAGES, train=False))()["params"]
    params = flatten_dict(params, sep="/")
    assert not params["cls_token"].any()
    assert np.std(params["positions"]) == pytest.approx(0.02, rel=0.05)
    assert np.std(params["block_0/mlp/project/kernel"]) == pytest.approx(512**-0.5, rel=0.05)

    mimetic = params | initialization.mimetic_attention(params)
    q, k, v, o = (
        np.array(mimetic[f"block_0/attn/{n}/kernel"]) for n in ("query", "key", "value", "out")
    )
    assert np.diag(q @ k.T).mean() == pytest.approx(1, abs=0.05)
    assert np.diag(v @ o).mean() == pytest.approx(-0.4, abs=0.05)

    positions = np.array(initialization.sincos_positions(params, (8, 8))["positions"])[0, 1:]
    likeness = (positions @ positions[3 * 8 + 3]).reshape(8, 8)
    assert likeness[3, 3] > likeness[3, 4] > likeness[3, 6] > likeness[6, 6]
    assert likeness[3, 4] == pytest.approx(likeness[4, 3])


def test_sinusoids_follow_the_paper():
    table = sinusoids(50, 8)
    assert table[17, 4] == pytest.approx(math.sin(17 / 10_000 ** (4 / 8)))
    assert table[17, 5] == pytest.approx(math.cos(17 / 10_000 ** (4 / 8)))


@pytest.mark.parametrize("noise", [{"dropout": 0.5}, {"drop_path": 0.5}])
def test_noise_acts_only_in_training(noise):
    module = ViT(3, patch_size=16, width=8, depth=2, num_heads=2, **noise)
    images = jnp.tile(IMAGES, (4, 1, 1, 1))
    variables = random_variables(module, images, train=False)

    def spread(train):
        run = jax.jit(lambda key: module.apply(variables, images, train=train, rngs=key))
        return np.abs(run(jax.random.key(0)) - run(jax.random.key(1))).max()

    assert spread(train=True) > 0.01
    assert spread(train=False) == 0


def test_a_patch_size_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match="patch_size=5 does not divide 32x32"):
        count(MINI.clone(patch_size=5), 32)


@pytest.mark.parametrize(
    "typo", [{"head": "MLP"}, {"pool": "max"}, {"stem": ConvStem((4,), (0,), "Batch")}]
)
def test_a_mistyped_choice_is_refused(typo):
    with pytest.raises(ValueError, match="must be"):
        count(MINI.clone(**typo), 32)


def test_whitened_patches_are_uncorrelated():
    smooth = jnp.asarray(np.random.default_rng(0).normal(size=(64, 8, 8, 3)).cumsum(2), "float32")
    whitened, _ = jax.jit(WhitenPatches(2).init_with_output)(jax.random.key(0), smooth)
    patches = np.array(whitened).reshape(64, 4, 2, 4, 2, 3).swapaxes(2, 3).reshape(-1, 12)
    np.testing.assert_allclose(patches.T @ patches / len(patches), np.eye(12), atol=0.02)


@pytest.mark.parametrize("module", [MINI.clone(stem=ConvStem()), ResNet(3, ConvStem((8,), (2,)))])
def test_a_spec_survives_json(module):
    assert from_spec(json.loads(json.dumps(specs.to_spec(module)))) == module


class MaskedAutoencoder(nn.Module):
    encoder: ViT

    @nn.compact
    def __call__(self, images, visible):
        tokens = self.encoder.embed(images, train=True)[:, visible]
        return nn.Dense(48)(self.encoder.encode(tokens, train=True))


def test_the_stages_make_the_model_and_serve_a_masked_autoencoder():
    vit = ViT(3, patch_size=16, width=8, depth=1, num_heads=2)
    variables = random_variables(vit, IMAGES, train=False)

    @jax.jit
    def stages(x):
        found = []
        for stage in ("embed", "encode", "readout"):
            found.append(x := vit.apply(variables, x, train=False, method=stage))
        return found

    tokens, encoded, logits = stages(IMAGES)
    assert tokens.shape == encoded.shape == (2, 5, 8)
    assert_close(logits, forward(vit, variables))

    mae, visible = MaskedAutoencoder(vit), np.array([0, 1, 4])  # The top left and bottom right.
    weights = random_variables(mae, IMAGES, visible)
    slopes = np.array(jax.jit(jax.grad(lambda x: mae.apply(weights, x, visible).var()))(IMAGES))
    assert (slopes[0, ::16, ::16, 0] != 0).tolist() == [[True, False], [False, True]]
