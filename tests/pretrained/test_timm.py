"""timm's configs, and ImageNet-1k's classes."""

import csv
import json
import re

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy import special

import vit_jax
from vit_jax.data.image_split import read_splits
from vit_jax.datasets.sources import open_source
from vit_jax.messages import InputError

PIXELS = np.zeros((8, 8, 3), np.uint8)
NAMES = ["oak", "elm", "ash"]
KNOWN = {0: "tench", 1: "goldfish", 207: "golden retriever", 340: "zebra", 963: "pizza"}
IMAGENET = [(KNOWN | {999: "toilet tissue"}).get(n, f"thing {n}") for n in range(1000)]
RETRIEVER = 20.0 * (np.arange(1000) == 207)


def save_timm(folder, logits, inner=(), prefix="", **outer):
    """A model that gives these logits for every image."""
    shapes = {"patch_embed.proj": (6, 3, 4, 4), "norm": (6,), "blocks.0.attn.qkv": (18, 6)}
    shapes |= {f"blocks.0.{name}": (6,) for name in ("norm1", "norm2")}
    shapes |= {f"blocks.0.{name}": (6, 6) for name in ("attn.proj", "mlp.fc1", "mlp.fc2")}
    tensors = {f"{name}.weight": np.ones(shape, "f") for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": np.ones(shape[0], "f") for name, shape in shapes.items()}
    tensors |= {"cls_token": np.ones((1, 1, 6), "f"), "pos_embed": np.ones((1, 5, 6), "f")}
    tensors |= {"head.weight": np.zeros((len(logits), 6), "f"), "head.bias": np.float32(logits)}
    tensors = {prefix + name: x for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    inner = {"input_size": [3, 8, 8], "crop_pct": 1.0} | dict(inner)
    config = {"architecture": "vit_tiny_patch16_224", "pretrained_cfg": inner}
    config["model_args"] = {"embed_dim": 6} | outer.pop("model_args", {})
    (folder / "config.json").write_text(json.dumps(config | outer))
    return folder


@pytest.fixture
def named(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(IMAGENET))}))
    hub.commit("main", folder)
    return hub


def test_a_multi_label_head_gets_sigmoids_and_small_ones_keep_their_digits(tmp_path, cli):
    logits, problem = [3, -16, -40], "multi_label_classification"
    save_timm(tmp_path, logits, prefix="timm_model.", label_names=NAMES, problem_type=problem)
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (row,) = csv.DictReader(cli("predict", tmp_path, tmp_path / "a.png", "--csv")[1].splitlines())
    found = [float(row[f"probability_{rank}"]) for rank in (1, 2, 3)]
    np.testing.assert_allclose(found, special.expit(logits), rtol=1e-5)


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [
        ({"label_names": NAMES}, {}, NAMES),
        ({"labels": NAMES}, {}, NAMES),
        ({"label_names": {"2": "ash", "0": "oak"}}, {}, ["oak", "1", "ash"]),
        ({"label_names": ["x", "y", "z"]}, {"label_names": NAMES}, NAMES),
        ({}, {"id2label": dict(enumerate(NAMES))}, NAMES),
        ({"label_names": ["of", "another"]}, {}, ["0", "1", "2"]),
    ],
)
def test_class_names_are_found_wherever_timm_keeps_them(inner, outer, expected, tmp_path):
    assert vit_jax.load(save_timm(tmp_path, [0, 0, 0], inner, **outer)).class_names == expected


@pytest.mark.parametrize("arguments", [{"img_size": 8}, {"pos_drop_rate": 0.1, "qk_norm": False}])
def test_a_dynamic_model_takes_its_input_size(arguments, tmp_path):
    arguments = arguments | {"dynamic_img_size": True}
    model = vit_jax.load(
        save_timm(tmp_path, [0], {"input_size": [3, 12, 16]}, model_args=arguments)
    )
    assert model.preprocessing.size == (12, 16)
    assert model.weights["params/positions"].shape == (1, 1 + 3 * 4, 6)


@pytest.mark.parametrize(("spare", "offset"), [(1, 0), (2, 1), (3, 2), (5, 2), (7, 4)])
def test_the_crop_begins_where_torchvisions_does(spare, offset, tmp_path):
    fit = vit_jax.load(save_timm(tmp_path, [0])).preprocessing.fit
    wide = np.random.default_rng(0).integers(256, size=(8, 8 + spare, 3), dtype=np.uint8)
    middle = wide[:, offset : offset + 8]
    np.testing.assert_array_equal(fit(Image.fromarray(wide)), middle)
    np.testing.assert_array_equal(fit(Image.fromarray(wide.swapaxes(0, 1))), middle.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("inner", "outer", "message"),
    [
        ({"crop_mode": "border"}, {}, "pads its images"),
        ({"crop_pct": 1.15}, {}, "pads its images"),
        ({}, {"label_names": NAMES}, "3 label_names for 2 classes"),
    ],
)
def test_what_we_cannot_reproduce_is_refused(inner, outer, message, tmp_path):
    with pytest.raises(InputError, match=message):
        vit_jax.load(save_timm(tmp_path, [0, 0], inner, **outer))


@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        ({"tag": "augreg_in21k_ft_in1k"}, "golden retriever"),
        ({"tag": "augreg_in21k"}, "207"),
        ({"tag": "augreg_in1k", "num_classes": 10}, "207"),
        ({}, "207"),
    ],
)
def test_only_imagenets_own_head_gets_its_names(inner, expected, named, tmp_path):
    assert vit_jax.load(save_timm(tmp_path, RETRIEVER, inner)).class_names[207] == expected
    named.go_offline()
    assert vit_jax.load(tmp_path).class_names[207] == expected


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("folders", [("n02099601", "n01440764"), ("207", "0")])
def test_imagenet_is_scored_on_synsets_or_numbers(folders, offline, named, tmp_path, capsys):
    for folder, count in zip(folders, (3, 1), strict=True):
        (home := tmp_path / "data" / folder).mkdir(parents=True)
        for n in range(count):
            Image.fromarray(PIXELS + count + n).save(home / f"{n}.png")
    if offline:
        named.go_offline()
    model = vit_jax.load(save_timm(tmp_path, RETRIEVER, {"tag": "fb_in1k"}))
    assert model.class_names[207] == ("n02099601" if offline else "golden retriever")
    assert ("cannot be fetched" in capsys.readouterr().err) == offline
    assert model.evaluate(tmp_path / "data")["accuracy"] == 0.75

    other_order = vit_jax.load(save_timm(tmp_path, RETRIEVER, label_names=sorted(IMAGENET)))
    with pytest.raises(InputError, match="not trained on"):
        other_order.evaluate(tmp_path / "data")


def test_a_split_in_memory_is_cropped_as_a_single_image_is(tmp_path):
    preprocessing = vit_jax.load(save_timm(tmp_path, [0])).preprocessing
    wide = np.random.default_rng(0).integers(256, size=(8, 11, 3), dtype=np.uint8)
    (tmp_path / "data" / "a").mkdir(parents=True)
    Image.fromarray(wide).save(tmp_path / "data" / "a" / "wide.png")
    (split,) = read_splits(open_source(str(tmp_path / "data")), preprocessing).values()
    np.testing.assert_array_equal(split.array[0], wide[:, 2:10])


def test_a_config_that_does_not_give_the_heads_is_refused_until_it_does(tmp_path):
    with pytest.raises(InputError, match=r'width of 6.*"num_heads": N'):
        vit_jax.load(save_timm(tmp_path, [0], model_args={"embed_dim": 192}))
    save_timm(tmp_path, [0], model_args={"embed_dim": 192, "num_heads": 2})
    assert vit_jax.load(tmp_path).module.num_heads == 2


def test_positions_that_fit_no_grid_are_refused_until_the_size_is_given(tmp_path):
    file = save_timm(tmp_path, [0]) / "model.safetensors"
    tensors = safetensors.numpy.load_file(file) | {"pos_embed": np.ones((1, 7, 6), "f")}
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(InputError, match=r"7 positions.*img_size"):
        vit_jax.load(tmp_path)
    save_timm(tmp_path, [0], model_args={"img_size": [8, 12]})
    safetensors.numpy.save_file(tensors, file)
    assert vit_jax.load(tmp_path).preprocessing.size == (8, 12)


@pytest.mark.parametrize(
    ("architecture", "lacking"),
    [
        ("vit_tiny_patch16_clip_224", "first_norm"),
        ("vit_tiny_patch16_siglip_224", "attention_pool"),
    ],
)
def test_weights_that_lack_a_layer_of_their_family_are_refused(architecture, lacking, tmp_path):
    with pytest.raises(InputError, match=f"{lacking}.*: missing"):
        vit_jax.load(save_timm(tmp_path, [0], architecture=architecture))


def test_an_unread_class_token_and_the_pooled_norm_survive_saving(tmp_path):
    file = save_timm(tmp_path, [0, 0], global_pool="avg") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(
        {re.sub("^norm", "fc_norm", n): x for n, x in tensors.items()}, file
    )
    model = vit_jax.load(tmp_path)
    assert (model.module.pool, model.module.last_norm) == ("mean", "pooled")
    np.testing.assert_array_equal(model.weights["params/register_tokens/tokens"], 2)
    vit_jax.save(model, tmp_path / "saved")
    assert vit_jax.load(tmp_path / "saved").module == model.module


@pytest.mark.parametrize("has_timms_file", [False, True])
def test_open_clips_file_is_fetched_only_where_timms_is_missing(has_timms_file, hub, tmp_path):
    file = save_timm(tmp_path, [0] * 512, architecture="vit_tiny_patch16_clip_224")
    file = file / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors |= {"norm_pre.weight": np.ones(6, "f"), "norm_pre.bias": np.ones(6, "f")}
    safetensors.numpy.save_file(tensors, file)
    towers = {f"visual.trunk.{name}": x for name, x in tensors.items() if name != "head.bias"}
    towers["text.token_embedding.weight"] = np.ones(1, "f")
    safetensors.numpy.save_file(towers, tmp_path / "open_clip_model.safetensors")
    if not has_timms_file:
        file.unlink()
    hub.commit("main", tmp_path)
    model = vit_jax.load("hf:a/b")
    assert (model.class_names, model.module.projection) == ([], 512)
    assert any("open_clip_model" in path for path in hub.asked) != has_timms_file
