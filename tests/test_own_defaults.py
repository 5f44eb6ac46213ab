"""A default, a token or a collection of the user's own is either honoured or refused."""

import dataclasses
import re

import flax.linen as nn
import jax.numpy as jnp
import pytest

import vit_jax
from tests.support import tiny_config
from vit_jax.config.architecture import build_image_model
from vit_jax.models import EncoderBlock, Mlp, ViT
from vit_jax.models.blocks import Block
from vit_jax.transfer.changed_model import changed_model
from vit_jax.workdir.modules import check_outputs, require_patches_last

SHAPE = (8, 8, 3)


def build(keys=None):
    return build_image_model(tiny_config("digits", keys), 3)


def edit_default(monkeypatch, cls, name, value):
    (field,) = (field for field in dataclasses.fields(cls) if field.name == name)
    monkeypatch.setattr(field, "default", value)


def advice_of(error):
    """Returns the config keys that a refusal says to add."""
    return dict(re.findall(r"Add --config\.([\w.]+)=([\w.]+)", str(error.value)))


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (ViT, "dropout", 0.1),
        (ViT, "depth", 3),
        (ViT, "registers", 2),
        (EncoderBlock, "mlp_ratio", 2.0),
        (Mlp, "activation", "relu"),
    ],
)
def test_an_edited_default_is_refused_until_its_key_is_set(monkeypatch, cls, name, value):
    edit_default(monkeypatch, cls, name, value)
    with pytest.raises(vit_jax.InputError, match="would have no effect") as error:
        build()
    assert getattr(build(advice_of(error)), name) == value


def test_a_default_that_the_subclass_sets_again_is_refused(monkeypatch):
    edit_default(monkeypatch, Block, "attention_cls", nn.Dense)
    with pytest.raises(vit_jax.InputError, match=r"options\.py sets attention_cls again"):
        build()


@pytest.fixture
def relu_mlp(tmp_path):
    text = 'from vit_jax.models import Mlp\nclass X(Mlp):\n    activation: str = "relu"\n'
    (tmp_path / "mine.py").write_text(text)
    return {"model.mlp": f"{tmp_path}/mine.py:X"}


def test_an_own_layers_default_is_refused_until_its_key_is_set(relu_mlp):
    with pytest.raises(vit_jax.InputError, match="X's default activation='relu'") as error:
        build(relu_mlp)
    assert build(relu_mlp | advice_of(error)).activation == "relu"


def test_an_own_layers_default_is_refused_in_a_pretrained_model_too(relu_mlp):
    with pytest.raises(vit_jax.InputError, match="X's default activation='relu'"):
        changed_model(vit_jax.load_config("finetune", relu_mlp), ViT())


class WithToken(ViT):
    """A ViT with one more token, which gets a row in the table of positions."""

    place: int = 0  # Among the 4 patches.
    is_mean: bool = False  # Whether the token is the patches' mean, or else is learned.

    @nn.compact
    def embed_patches(self, images, *, train):
        x = super().embed_patches(images, train=train)
        token = self.param("own", nn.initializers.zeros, (1, 1, self.width))
        token = x.mean(axis=1, keepdims=True) if self.is_mean else token.repeat(len(x), axis=0)
        return jnp.concatenate([x[:, : self.place], token, x[:, self.place :]], axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("is_mean", [False, True])
@pytest.mark.parametrize("place", [1, 4])
def test_own_tokens_are_refused_until_they_come_before_the_patches(place, is_mean):
    vit = WithToken(3, 4, 8, 1, 2, registers=1, place=place, is_mean=is_mean)
    with pytest.raises(vit_jax.InputError, match="Do without, or put those tokens before"):
        require_patches_last(vit, SHAPE, "Do without")
    require_patches_last(vit.clone(place=0), SHAPE, "Do without")


class Counts(nn.Module):
    collection: str
    writes: bool = True

    @nn.compact
    def __call__(self, images, *, train):
        count = self.variable(self.collection, "count", jnp.zeros, ())
        if train and self.writes:
            count.value += 1
        return nn.Dense(3)(images.mean(axis=(1, 2))) * count.value


def test_a_collection_that_training_would_not_update_is_refused():
    with pytest.raises(vit_jax.InputError, match=r'"counts" in training.*in "batch_stats"'):
        check_outputs(Counts("counts"), SHAPE, 3)
    check_outputs(Counts("batch_stats"), SHAPE, 3)


def test_a_collection_that_is_only_read_needs_no_message(capsys):
    check_outputs(Counts("counts", writes=False), SHAPE, 3)
    assert capsys.readouterr().err == ""
