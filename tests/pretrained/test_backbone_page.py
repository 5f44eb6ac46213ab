"""A pretrained model in the user's own code: its guide, new heads, and saving."""

import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

import vit_jax
from tests.pretrained.test_timm import PIXELS, save_timm
from tests.support import ROOT, assert_close, assert_equal
from vit_jax.messages import InputError

FIXTURES = ROOT / "tests/fixtures"


def save_narrow_vit_tiny(folder, width=24, patch_size=16):
    """Saves random weights in timm's layout, for a ViT-Tiny that is narrow and has four blocks."""
    shapes = {"patch_embed.proj": (width, 3, patch_size, patch_size), "head": (3, width)}
    norms = ["norm"]
    for block in (f"blocks.{number}" for number in range(4)):
        shapes[f"{block}.attn.qkv"] = (3 * width, width)
        shapes |= {f"{block}.{x}": (width, width) for x in ("attn.proj", "mlp.fc1", "mlp.fc2")}
        norms += [f"{block}.norm1", f"{block}.norm2"]
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    tokens = 1 + (224 // patch_size) ** 2
    shapes |= {"cls_token": (1, 1, width), "pos_embed": (1, tokens, width)}
    random = np.random.default_rng(0)
    tensors = {name: 0.1 * random.standard_normal(shape, "f") for name, shape in shapes.items()}
    tensors |= {f"{name}.weight": np.ones(width, "f") for name in norms}
    for name in [name for name in tensors if name.endswith(".weight")]:
        tensors[name.replace(".weight", ".bias")] = np.zeros(len(tensors[name]), "f")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224"}
    config["model_args"] = {"embed_dim": width, "patch_size": patch_size}
    config["pretrained_cfg"] = {"input_size": [3, 224, 224], "crop_pct": 0.9}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
def test_the_page_runs_as_written(hub, tmp_path, monkeypatch):
    hub.commit("main", save_narrow_vit_tiny(tmp_path))
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/guides/use-a-backbone.md").read_text(encoding="utf-8")
    page = {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), page)

    assert np.mean(page["guesses"] == page["labels"][1500:]) > 0.18  # Guessing gives 0.1.
    gradients = page["feature_gradients"]
    assert np.any(gradients["patches"]["kernel"])
    assert not np.any(gradients["norm"]["scale"])  # This layer comes after the block.

    saved = vit_jax.load("digits-vit")
    assert_equal(saved.variables["params"], page["params"])
    assert saved.predict(page["digits"].images[-1] / 16).labels[0] == f"digit {page['guesses'][-1]}"


def test_a_new_head_keeps_the_backbone_and_passes_gradients_to_it():
    old = vit_jax.load(FIXTURES / "format_1/export")
    new = vit_jax.load(FIXTURES / "format_1/export", num_classes=7)
    backbone = [name for name in old.weights if not name.startswith("params/head/")]
    assert_equal([new.weights[name] for name in backbone], [old.weights[name] for name in backbone])
    assert new.class_names == new.task.names == list("0123456")

    images = new.preprocessing.normalize(new.preprocessing.noise(1))

    def first_logit(params):
        return new.module.apply(new.variables | {"params": params}, images, train=False)[0, 0]

    logit, gradients = jax.jit(jax.value_and_grad(first_logit))(new.variables["params"])
    assert abs(logit) < 0.05
    assert np.any(gradients["patches"]["kernel"])


def test_with_no_classes_the_outputs_are_the_features(tmp_path):
    model = vit_jax.load(save_timm(tmp_path, [0, 0]), num_classes=0)
    assert not model.class_names
    assert_close(model.outputs(PIXELS[None])[0], vit_jax.load(tmp_path).embed(PIXELS))


@pytest.mark.parametrize("count", [-1, 2.5, "3"])
def test_a_number_of_classes_must_be_whole(count, tmp_path):
    with pytest.raises(InputError, match="must be a whole number"):
        vit_jax.load(save_timm(tmp_path, [0, 0]), num_classes=count)


@pytest.mark.parametrize("names", [["a"], ["a", "a"], ["a", "b", "c"]])
def test_class_names_must_name_each_output_once(names, tmp_path):
    with pytest.raises(InputError, match="2 outputs"):
        vit_jax.load(save_timm(tmp_path, [0, 0])).class_names = names


def test_saving_refuses_weights_that_do_not_fit_and_a_folder_that_exists(tmp_path):
    model = vit_jax.load(save_timm(tmp_path, [0, 0]))
    with pytest.raises(InputError, match="exists already"):
        vit_jax.save(model, tmp_path)
    model.variables = model.variables["params"]
    with pytest.raises(InputError, match="do not fit its module"):
        vit_jax.save(model, tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_changed_weights_are_saved_without_the_old_ones_scores(tmp_path):
    model = vit_jax.load(FIXTURES / "format_3/probe")
    assert model.out_of_fold
    model.weights["params/head/bias"] = model.weights["params/head/bias"] + 1
    vit_jax.save(model, tmp_path / "changed")
    saved = vit_jax.load(tmp_path / "changed")
    assert saved.out_of_fold is None
    assert saved.familiarity is None
