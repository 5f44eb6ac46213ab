"""An edit to what any kernel stands for reaches the logits and the gradients."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_close, random_variables
from vit_jax import messages
from vit_jax.models import PRESETS, Attention, ConvStem, Mlp, ViT, attention, blocks, stems
from vit_jax.models.attention import MultiHeadAttention
from vit_jax.runtime.jaxprs import product_flops
from vit_jax.runtime.kernels import LayerOptions
from vit_jax.runtime.kernels import cpu as kernels
from vit_jax.runtime.kernels.table import KERNELS
from vit_jax.runtime.kernels.unread import without_unread

IMAGES = jnp.asarray(np.random.default_rng(0).normal(size=(2, 8, 8, 3)), "float32")
VIT = ViT(3, patch_size=4, width=8, depth=1, num_heads=2)
WEIGHTS = attention.attention_weights
GELU = blocks.gelu
SPLIT = Attention.split_heads


def gradients(module, platform):
    variables = random_variables(module, IMAGES, train=False)

    def loss(params):
        def forward():
            return module.apply(variables | {"params": params}, IMAGES, train=False)

        with LayerOptions(platform).applied():
            logits = without_unread(forward) if platform else forward()
        return jnp.sin(logits).sum(), logits

    return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])


def centred_heads(self, x):
    """Each query depends on all the others, so the last block cannot leave any out."""
    return SPLIT(self, x - x.mean(1, keepdims=True))


def heads_by_position(self, x):
    """This edit counts the tokens, so it would notice being given only the first."""
    return SPLIT(self, x * jnp.arange(x.shape[1], 0, -1)[None, :, None])


def max_pool(self, x):
    return nn.avg_pool(x, (2, 2), (2, 2))


EDITS = {
    "weights": (attention, "attention_weights", lambda *x: WEIGHTS(*x) ** 2, "Attention.attend"),
    "only a gradient": (
        attention,
        "attention_weights",
        lambda q, k, *others: WEIGHTS(q, jax.lax.stop_gradient(k), *others),
        "Attention.attend",
    ),
    "bias": (
        attention,
        "attention_weights",
        lambda q, k, m, b: WEIGHTS(q, k, m, 2 * b),
        "Attention.attend",
    ),
    "gelu": (blocks.ACTIVATIONS, "gelu", lambda x: GELU(1.1 * x), "Mlp.activate"),
    "relu": (blocks.ACTIVATIONS, "relu", lambda x: nn.relu(x) ** 2, "Mlp.activate"),
    "pool": (stems.ConvLayer, "max_pool", nn.module.wrap_method_once(max_pool), "max_pool"),
    "mixed queries": (MultiHeadAttention, "split_heads", centred_heads, None),
    "counted queries": (MultiHeadAttention, "split_heads", heads_by_position, None),
}


@pytest.mark.parametrize(
    ("edit", "platform"), [*((edit, "cpu") for edit in EDITS), ("weights", "gpu")]
)
def test_an_edit_takes_effect_and_is_named(edit, platform, monkeypatch, capsys):
    home, name, body, named = EDITS[edit]
    module = VIT.clone(activation="relu") if edit == "relu" else VIT
    if edit == "bias":
        module = ViT(3, 4, 8, 1, 2, positions="relative")
    if edit == "pool":
        module = VIT.clone(patch_size=2, stem=ConvStem((4,), (0,), "group"))
    messages.say_once.cache_clear()
    (monkeypatch.setitem if isinstance(home, dict) else monkeypatch.setattr)(home, name, body)
    assert_close(gradients(module, platform), gradients(module, None), 5e-5)
    notes = capsys.readouterr().err.splitlines()
    assert [f"{named} uses the reference implementation" in note for note in notes] == [
        True
    ] * bool(named)


class OddLayers(nn.Module):
    """Each of Flax's layers that has a kernel, with a field that the form knows nothing of."""

    @nn.compact
    def __call__(self, x, *, train):
        def doubled(*arrays, **_):
            return [x if x is None else 2 * x for x in arrays]

        x = nn.Conv(4, (3, 3), promote_dtype=doubled)(x)
        x = nn.LayerNorm(use_scale=False)(nn.Dense(4, promote_dtype=doubled)(x))
        return nn.Embed(3, 4, promote_dtype=doubled).attend(x.mean((1, 2)))


def test_flaxs_layers_keep_fields_that_the_forms_do_not_know():
    assert_close(gradients(OddLayers(), "cpu"), gradients(OddLayers(), None), 5e-5)


class Intercepts(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        with nn.intercept_methods(lambda method, args, kwargs, _: 2 * method(*args, **kwargs)):
            return nn.Dense(3)(x.mean((1, 2)))


def test_a_models_own_interceptor_is_not_bypassed():
    assert_close(gradients(Intercepts(), "cpu"), gradients(Intercepts(), None))


class Transforms(nn.Module):
    """Under these, a kernel keeps its name and becomes another function."""

    @nn.compact
    def __call__(self, x, *, train):
        experts = nn.vmap(nn.Dense, {"params": 0}, {"params": True}, in_axes=None, axis_size=2)
        x = experts(3, name="experts")(x.reshape(2, -1, 3)).sum(axis=0)
        slopes = nn.grad(lambda layer, x: layer(x).var(), nn.Dense(3), x)[0]
        return (x + slopes)[:, 0]


def test_vmap_and_grad_within_a_model():
    assert_close(gradients(Transforms(), "cpu"), gradients(Transforms(), None))


def test_the_edits_above_cover_the_table():
    covered = {(layer, "__call__") for layer in (nn.Dense, nn.Conv, nn.LayerNorm)}
    covered |= {
        (nn.Embed, "attend"),
        (Attention, "attend"),
        (Mlp, "activate"),
        (nn.Module, "max_pool"),
    }
    assert {(x.layer, x.method) for kernels in KERNELS.values() for x in kernels} == covered


class Sows(Attention):
    def attend(self, query, key, value, mask, *, train):
        self.sow("losses", "size", jnp.mean(query**2))
        return super().attend(query, key, value, mask, train=train)


def test_what_a_method_sows_is_kept_once():
    x, layer = IMAGES[:, 0].repeat(2, axis=-1), Sows(6, 2)
    variables = random_variables(Attention(6, 2), x, x, train=False)
    with LayerOptions("cpu").applied():
        sown = jax.eval_shape(lambda: layer.apply(variables, x, x, train=False, mutable="losses"))
    assert len(sown[1]["losses"]["size"]) == 1


@pytest.mark.parametrize(
    ("pool", "megaflop", "activation"),
    [("cls", 266, "gelu"), ("cls", 266, "relu"), ("mean", 330, "gelu_tanh")],
)
def test_the_unedited_model_is_fast_and_silent(pool, megaflop, activation, capsys, monkeypatch):
    monkeypatch.setattr(
        kernels, "attention", attention_kernel := mock.Mock(wraps=kernels.attention)
    )
    vit, image = (
        ViT(10, **PRESETS["mini"], pool=pool, activation=activation),
        jnp.ones((1, 32, 32, 3)),
    )
    variables = random_variables(vit, image, train=False)
    messages.say_once.cache_clear()
    with LayerOptions("cpu").applied():
        traced = jax.make_jaxpr(lambda v: without_unread(lambda: vit.apply(v, image, train=True)))(
            variables
        )
    assert round(3 * product_flops(traced) / 1e6) == megaflop
    assert attention_kernel.call_count >= 4
    assert capsys.readouterr().err == ""
