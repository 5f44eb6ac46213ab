"""Each of the later parts, against NumPy written from its paper."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from scipy import special

from tests.support import assert_close, random_variables, tiny_config
from vit_jax import experiment
from vit_jax.inference import Classifier, loader
from vit_jax.inference.own_modules import spec_of
from vit_jax.messages import InputError
from vit_jax.models import EncoderBlock, ModernViT, ViT
from vit_jax.models.patch_dropout import kept_tokens
from vit_jax.models.swiglu import SwiGlu
from vit_jax.viz import attention
from vit_jax.workdir.metadata import Metadata

IMAGES = jnp.asarray(np.random.default_rng(0).normal(size=(1, 4, 20, 3)), "float32")
SIZE = {"num_classes": 3, "patch_size": 2, "width": 16, "depth": 1, "num_heads": 2}
GATED = functools.partial(EncoderBlock, mlp_cls=SwiGlu)


def dense(layer, x):
    return x @ layer["kernel"].reshape(x.shape[-1], -1) + layer["bias"]


def norm(layer, x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return x * layer["scale"] + layer.get("bias", 0)


def mlp(layer, x):
    y = dense(layer["expand"], x)
    if "gate" in layer:
        return dense(layer["project"], y * (gate := dense(layer["gate"], x)) * special.expit(gate))
    return dense(layer["project"], y * special.ndtr(y))


def attend(layer, x, context, places=None, rope=False):
    """A pair of tokens at a time. A place is None for a token that is no patch."""
    split = [
        np.hsplit(dense(layer[n], y), 2)
        for n, y in (("query", x), ("key", context), ("value", context))
    ]
    heads = []
    for head, (q, k, v) in enumerate(zip(*split, strict=True)):
        if "norm" in layer:
            q, k = norm(layer["norm"]["query"], q), norm(layer["norm"]["key"], k)
        scores = q @ k.T / 8**0.5
        for i, j in itertools.product(range(len(q)), repeat=2) if places else ():
            offset = np.subtract(places[j] or (0, 0), places[i] or (0, 0))
            if rope:  # As complex numbers, of which only the difference in angle counts.
                turn = np.exp(1j * np.outer(offset, [1, 0.1]).ravel())
                product = (q[i, :4] - 1j * q[i, 4:]) * (k[j, :4] + 1j * k[j, 4:]) * turn
                scores[i, j] = product.real.sum() / 8**0.5
            elif "relative" in layer:
                table, (down, across) = layer["relative"]["table"][:, head], offset.clip(-7, 7) + 7
                scores[i, j] += (
                    table[:-1].reshape(15, 15)[down, across]
                    if places[i] and places[j]
                    else table[-1]
                )
        heads.append(special.softmax(scores, axis=1) @ v)
    return dense(layer["out"], np.hstack(heads))


def by_numpy(p, image, positions):
    places = list(itertools.product(range(2), range(10)))
    side = len(p["patches"]["kernel"])
    image = np.pad(image, [((side - 2) // 2,) * 2] * 2 + [(0, 0)], "edge")
    patches = [image[2 * r : 2 * r + side, 2 * c : 2 * c + side].ravel() for r, c in places]
    x = dense(p["patches"], np.float64(patches))
    if "sincos" in positions:
        angles = np.array(places)[:, :, None] * 10.0 ** -(np.arange(4) / 4)
        x = x + np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(20, 16)
    if "cls_token" in p:
        x, places = np.vstack([p["cls_token"][0], x]), [None, *places]
    x = x + p["positions"][0] if positions == "learned" else x
    read = len(x)
    if "register_tokens" in p:
        x, places = np.vstack([x, p["register_tokens"]["tokens"][0]]), [*places, None, None]
    block = p["block_0"]
    y = norm(block["attn_norm"], x)
    x = x + attend(block["attn"], y, y, places, positions == "rope")
    x = norm(p["norm"], x + mlp(block["mlp"], norm(block["mlp_norm"], x)))[:read]
    if pool := p.get("attention_pool"):
        y = attend(pool["gather"], pool["token"][0], x)
        return dense(p["head"], y + mlp(pool["mlp"], norm(pool["norm"], y)))
    return dense(p["head"], x[:1] if "cls_token" in p else x.mean(0, keepdims=True))


@pytest.mark.parametrize(
    "options",
    [
        {"positions": "relative", "registers": 2},
        {"positions": "rope", "qk_norm": True, "block_cls": GATED},
        {"positions": "sincos", "pool": "attention", "registers": 2},
        {"positions": "none", "pool": "mean", "registers": 2, "patch_dropout": 0.5},
        {"registers": 2},
        {"positions": "sincos+relative", "patch_overlap": 1},
    ],
    ids=str,
)
def test_logits_match_plain_numpy(options):
    module = ModernViT(**SIZE | options)
    variables = random_variables(module, IMAGES, train=False)
    actual = jax.jit(functools.partial(module.apply, train=False))(variables, IMAGES)
    assert_close(actual, by_numpy(variables["params"], np.array(IMAGES[0]), module.positions), 2e-5)


def test_with_no_option_it_has_the_plain_vits_weights():
    def shapes(module):
        return jax.tree.map(np.shape, random_variables(module, IMAGES, train=False))

    assert shapes(ModernViT(**SIZE)) == shapes(ViT(**SIZE))


def test_patch_dropout_keeps_the_learned_tokens_and_each_patchs_place():
    kept = np.array(
        jax.jit(kept_tokens, static_argnums=range(1, 6))(jax.random.key(0), 400, 1, 8, 2, 0.25)
    )
    assert (np.diff(kept) > 0).all()
    assert_close(np.bincount(kept.ravel()) / 400, np.array([1, *[0.75] * 8, 1, 1]), 0.05)

    module = ModernViT(**SIZE, positions="rope", patch_dropout=0.5)
    variables = random_variables(module, IMAGES, train=False)

    @jax.jit
    def scores(variables):
        found = (
            module.apply(
                variables, IMAGES, train=t, rngs=jax.random.key(0), mutable="intermediates"
            )[1]
            for t in (True, False)
        )
        return [x["intermediates"]["block_0"]["attn"]["attention"][0][0, 0, 0] for x in found]

    some, every = (np.array(x) / x[0] for x in scores(variables))  # From the class token.
    assert (len(some), len(every)) == (11, 21)
    assert np.abs(some[:, None] / every[None] - 1).min(axis=1).max() < 1e-4


def test_a_model_with_every_part_is_stored_resized_and_explained(colours):
    keys = {"model.positions": "relative", "model.registers": 2, "model.qk_norm": True}
    keys |= {"model.mlp": "swiglu", "model.pool": "attention", "model.patch_dropout": 0.3}
    keys |= {"model.patch_overlap": 1}
    job = experiment.prepare(tiny_config(colours, keys)).job
    metadata = Metadata(**job.metadata.to_json())
    module = loader.stored_module(metadata, (), "it")
    assert spec_of(module) == spec_of(job.module)
    variables = random_variables(module, np.zeros((1, 8, 8, 3), "f"), train=False)
    model = loader._at_size(Classifier(module, flatten_dict(variables, sep="/"), metadata), (8, 12))
    (seen,) = attention.image_attention(model, np.zeros((1, 8, 12, 3), np.uint8))
    assert (seen.weights.shape, seen.patches.tolist()) == ((1, 2, 8, 8), [[0, 1, 2], [3, 4, 5]])
    assert_close(seen.readout, np.array([1 / 6] * 6 + [0, 0]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.positions": "rope", "model.width": 12}, "rope needs a model.width"),
        ({"model.mlp": "swiglu", "model.activation": "relu"}, "Leave out model.activation"),
        ({"model.registers": 1, "model.name": "resnet", "stem.channels": 4}, "is for a ViT"),
        ({"train.image_sizes": (4, 8)}, "needs positions that fit any size"),
        ({"train.image_sizes": (16,), "model.positions": "none"}, "up to data.image_size"),
    ],
)
def test_parts_that_do_not_combine_are_refused_by_name(colours, keys, message):
    with pytest.raises(InputError, match=message):
        experiment.prepare(tiny_config(colours, keys))


def test_a_growing_resolution_trains_on_small_pictures_first_and_costs_less(colours):
    def run(*sizes):
        keys = {"model.positions": "sincos", "train.image_sizes": sizes, "train.epochs": 2}
        return experiment.prepare(tiny_config(colours, keys))

    def flops(run, steps):
        return run.job.training_flops(run.shapes, steps)

    def size_at(step):
        batch = growing.job.read(np.arange(2), step) | {"place": np.arange(2), "real": np.ones(2)}
        return jax.eval_shape(growing.job.augment, jax.random.key(0), batch)["pixels"].shape[1:3]

    growing, small, full = run(4, 8), run(4), run()
    half = growing.steps_per_epoch
    assert [size_at(step) for step in (0, half - 1, half, 9 * half)] == [(4, 4)] * 2 + [(8, 8)] * 2
    assert flops(growing, half) == flops(small, half) < flops(full, half) / 2
    assert flops(growing, 2 * half) == flops(small, half) + flops(full, half)
