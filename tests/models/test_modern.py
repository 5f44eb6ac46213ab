"""Each of the later parts, against NumPy written from its paper."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from scipy import special

from tests.support import assert_close, flops_of, random_variables, tiny_config
from vit_jax.inference import Classifier, loader
from vit_jax.messages import InputError
from vit_jax.models import Attention, EncoderBlock, ModernViT, ViT
from vit_jax.models import attention as attention_file
from vit_jax.models.patch_dropout import kept_tokens
from vit_jax.models.swiglu import SwiGlu
from vit_jax.training.build import prepare
from vit_jax.viz import attention
from vit_jax.workdir.metadata import Metadata
from vit_jax.workdir.modules import spec_of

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


def attend(layer, x, context, coords=None, rope=False):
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
        for i, j in itertools.product(range(len(q)), repeat=2) if coords else ():
            offset = np.subtract(coords[j] or (0, 0), coords[i] or (0, 0))
            if rope:  # As complex numbers, of which only the difference in angle counts.
                turn = np.exp(1j * np.outer(offset, [1, 0.1]).ravel())
                product = (q[i, :4] - 1j * q[i, 4:]) * (k[j, :4] + 1j * k[j, 4:]) * turn
                scores[i, j] = product.real.sum() / 8**0.5
            elif "relative" in layer:
                table, (down, across) = layer["relative"]["table"][:, head], offset.clip(-7, 7) + 7
                scores[i, j] += (
                    table[:-1].reshape(15, 15)[down, across]
                    if coords[i] and coords[j]
                    else table[-1]
                )
        heads.append(special.softmax(scores, axis=1) @ v)
    return dense(layer["out"], np.hstack(heads))


def by_numpy(p, image, positions, parts):
    coords = list(itertools.product(range(2), range(10)))
    side = len(p["patches"]["kernel"])
    image = np.pad(image, [((side - 2 // parts) // 2,) * 2] * 2 + [(0, 0)], "edge")
    patches = [
        [image[2 * r + i :, 2 * c + j :][:side, :side].ravel() for r, c in coords]
        for i, j in itertools.product(range(parts), repeat=2)
    ]
    x = dense(p["patches"], np.float64(patches)).max(axis=0)
    if "sincos" in positions:
        angles = np.array(coords)[:, :, None] * 10.0 ** -(np.arange(4) / 4)
        x = x + np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(20, 16)
    if "cls_token" in p:
        x, coords = np.vstack([p["cls_token"][0], x]), [None, *coords]
    x = x + p["positions"][0] if positions == "learned" else x
    read = len(x)
    if "register_tokens" in p:
        x, coords = np.vstack([x, p["register_tokens"]["tokens"][0]]), [*coords, None, None]
    block = p["block_0"]
    y = norm(block["attn_norm"], x)
    x = x + attend(block["attn"], y, y, coords, positions == "rope")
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
        {"patch_pool": 2},
        {"patch_pool": 2, "patch_overlap": 1},
    ],
    ids=str,
)
def test_logits_match_plain_numpy(options):
    module = ModernViT(**SIZE | options)
    variables = random_variables(module, IMAGES, train=False)
    actual = jax.jit(functools.partial(module.apply, train=False))(variables, IMAGES)
    options = module.positions, module.patch_pool
    assert_close(actual, by_numpy(variables["params"], np.array(IMAGES[0]), *options), 2e-5)


def test_parts_that_do_not_divide_the_patch_are_refused(colours):
    with pytest.raises(ValueError, match="patch_pool=3 must divide"):
        ViT(**SIZE, patch_pool=3)
    with pytest.raises(InputError, match=r"model\.patch_pool must divide model\.patch_size=4"):
        prepare(tiny_config(colours, {"model.patch_size": 4, "model.patch_pool": 3}))


@pytest.mark.parametrize(
    "options", [{"positions": "relative"}, {"positions": "rope", "qk_norm": True}], ids=str
)
def test_an_edit_to_attention_weights_reaches_every_model(options, monkeypatch):
    module = ModernViT(**SIZE | options)
    variables, real = (
        random_variables(module, IMAGES, train=False),
        attention_file.attention_weights,
    )
    monkeypatch.setattr(attention_file, "attention_weights", lambda *inputs: 0 * real(*inputs))
    logits = jax.jit(functools.partial(module.apply, train=False))
    assert_close(logits(variables, IMAGES), logits(variables, -IMAGES))  # No patch is attended to.


@pytest.mark.parametrize("positions", ["relative", "rope"])
def test_a_subset_of_tokens_keeps_its_positions_or_is_refused(positions):
    module = ViT(**SIZE, positions=positions, pool="mean")
    vit = module.bind(random_variables(module, IMAGES, train=False))
    kept = np.random.default_rng(0).permutation(20)[:16]  # As many as a grid of 4x4 has.
    tokens, coords = vit.embed(IMAGES, train=False), vit.token_coords(2, 10)
    with pytest.raises(ValueError, match="needs to know where its tokens are"):
        vit.encode(tokens[:, kept], train=False)

    @jax.jit
    def encode(rows):
        return vit.encode(tokens[:, rows], train=False, coords=coords[:, rows])

    assert_close(encode(kept)[:, np.argsort(kept)], encode(np.sort(kept)), 1e-4)


def test_the_later_options_keep_a_blocks_own_attention():
    class Silent(Attention):
        def attend(self, query, key, value, mask, *, train):
            return 0 * value

    block = functools.partial(EncoderBlock, attention_cls=Silent)
    module = ModernViT(**SIZE, qk_norm=True, positions="rope", block_cls=block)
    variables = random_variables(module, IMAGES, train=False)
    assert "norm" in variables["params"]["block_0"]["attn"]
    logits = jax.jit(functools.partial(module.apply, train=False))
    assert_close(logits(variables, IMAGES), logits(variables, -IMAGES))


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
    keys |= {"model.patch_overlap": 1, "model.patch_pool": 2}
    run = prepare(tiny_config(colours, keys))
    metadata = Metadata(**run.metadata.to_json())
    module = loader.stored_module(metadata, (), "it")
    assert spec_of(module) == spec_of(run.model.module)
    variables = random_variables(module, np.zeros((1, 8, 8, 3), "f"), train=False)
    model = loader._at_size(
        Classifier(module, flatten_dict(variables, sep="/"), metadata, run.task),
        loader.LoadOptions(image_size=(8, 12)),
    )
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
        ({"train.image_sizes": (16,), "model.positions": "none"}, "up to the height of data"),
    ],
)
def test_parts_that_do_not_combine_are_refused_by_name(colours, keys, message):
    with pytest.raises(InputError, match=message):
        prepare(tiny_config(colours, keys))


def test_a_growing_resolution_trains_on_small_images_first_and_costs_less(colours):
    def run(*sizes):
        keys = {"model.positions": "sincos", "train.image_sizes": sizes, "train.epochs": 2}
        return prepare(tiny_config(colours, keys))

    def flops(run, steps):
        return flops_of(run, steps, run.total_steps)

    def size_at(step):
        batch = next(growing.batches(range(step, step + 1)))
        return jax.eval_shape(growing.augment, jax.random.key(0), batch)["pixels"].shape[1:3]

    growing, small, full = run(4, 8), run(4), run()
    half = growing.loader.sampler.steps_per_epoch
    assert [size_at(step) for step in (0, half - 1, half, 9 * half)] == [(4, 4)] * 2 + [(8, 8)] * 2
    assert flops(growing, half) == flops(small, half) < flops(full, half) / 2
    assert flops(growing, 2 * half) == flops(small, half) + flops(full, half)
