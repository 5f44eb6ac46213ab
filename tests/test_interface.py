"""The names and arguments that `docs/reference/python.md` promises. Breaks go in CHANGELOG.md."""

import dataclasses
import importlib
import inspect

import pytest

import vit_jax
from tests.support import ROOT
from vit_jax import models
from vit_jax.training.step import train_step

STORED = ROOT / "tests" / "fixtures" / "format_1"
FIELDS = {
    "Attention": "width num_heads dropout",
    "ConvStem": "channels residual_layers norm whiten_stride",
    "EncoderBlock": "num_heads mlp_ratio activation norm_eps pre_norm dropout "
    "residual_dropout drop_path layer_scale",
    "ResNet": "num_classes stem",
    "ViT": "num_classes patch_size width depth num_heads mlp_ratio head pool dropout "
    "drop_path activation norm_eps layer_scale distill_token stem whiten",
}


def arguments(function):
    return " ".join(inspect.signature(function).parameters)


def test_the_functions():
    assert vit_jax.__all__ == [
        "InputError",
        "Labelling",
        "RunError",
        "audit",
        "compare",
        "load",
        "load_config",
        "models",
        "save",
        "search",
        "sweep",
        "train",
    ]
    assert arguments(vit_jax.audit) == "source model table"
    assert arguments(vit_jax.Labelling) == "source out model tags table"
    assert arguments(vit_jax.search) == "model folder like text top_k skip_unreadable"
    assert issubclass(vit_jax.InputError, ValueError)
    assert issubclass(vit_jax.RunError, RuntimeError)
    assert arguments(vit_jax.load) == (
        "model module code allow_changed_code precision batch_size image_size bit_depth "
        "num_classes large"
    )
    assert arguments(vit_jax.save) == "model folder"
    assert arguments(vit_jax.load_config) == "name overrides"
    assert arguments(vit_jax.train) == "config workdir data module code allow_changed_code extend"
    assert arguments(train_step).startswith("state batch key model task optimizer")


def assert_offers(model, attributes, methods):
    expected = {"metadata", "module", "variables", "weights", *attributes.split(), *methods}
    assert expected <= set(dir(model))
    assert {name: arguments(getattr(model, name)) for name in methods} == methods


def test_what_load_gives_for_a_classifier():
    methods = {
        "predict": "images top_k labels prompt",
        "embed": "images",
        "prepare": "image",
        "predict_prepared": "images top_k",
        "evidence": "prepared outputs",
        "activations": "images names replace",
        "replacing": "replacements",
        "without_heads": "heads",
        "evaluate": "source split top_k skip_unreadable table",
    }
    assert_offers(vit_jax.load(STORED / "export"), "class_names preprocessing", methods)


@pytest.mark.parametrize("name", FIELDS)
def test_the_modules_fields(name):
    found = [field.name for field in dataclasses.fields(getattr(models, name))]
    assert found[: len(FIELDS[name].split())] == FIELDS[name].split()


@pytest.mark.parametrize(
    "name",
    [
        *("config:default_config", "config:load_config", "training.optimizer:schedule"),
        *("models.positions:sinusoids", "models.attention:attention_weights"),
        *("data.special_tokens:EOS", "data.augment:random_crop", "runtime.startup:start"),
        *("models.vit:ViT", "models:ModernViT", "tasks:Task", "tasks:Classification"),
    ],
)
def test_the_names_that_configs_and_lessons_import(name):
    module, attribute = name.split(":")
    assert hasattr(importlib.import_module(f"vit_jax.{module}"), attribute)
