import json
import re
import subprocess
from unittest import mock

import huggingface_hub.errors
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from PIL import Image
from scipy import special

import vit_jax
from tests.support import ROOT, assert_close, assert_equal, random_variables
from vit_jax.messages import InputError
from vit_jax.models import ViT
from vit_jax.pretrained.checkpoint import resize_positions

MODULE = ViT(3, patch_size=4, width=8, depth=1, num_heads=2)
IMAGES = jax.ShapeDtypeStruct((1, 8, 8, 3), "float32")
PARAMS = flatten_dict(random_variables(MODULE, IMAGES, train=False)["params"], sep="/")
OURS = {f"params/{name}": array for name, array in PARAMS.items()}
HUGGING_FACE = {
    "patches": "vit.embeddings.patch_embeddings.projection",
    "block_0/attn_norm": "vit.encoder.layer.0.layernorm_before",
    "block_0/attn/query": "vit.encoder.layer.0.attention.attention.query",
    "block_0/attn/key": "vit.encoder.layer.0.attention.attention.key",
    "block_0/attn/value": "vit.encoder.layer.0.attention.attention.value",
    "block_0/attn/out": "vit.encoder.layer.0.attention.output.dense",
    "block_0/mlp_norm": "vit.encoder.layer.0.layernorm_after",
    "block_0/mlp/expand": "vit.encoder.layer.0.intermediate.dense",
    "block_0/mlp/project": "vit.encoder.layer.0.output.dense",
    "norm": "vit.layernorm",
    "head": "classifier",
}


def save_hugging_face(folder, without="nothing", **changes):
    tensors = {
        "vit.embeddings.cls_token": PARAMS["cls_token"],
        "vit.embeddings.position_embeddings": PARAMS["positions"],
        "vit.pooler.dense.bias": np.zeros(8, "f"),
    }
    for ours, theirs in HUGGING_FACE.items():
        weight = PARAMS[f"{ours}/scale" if "norm" in ours else f"{ours}/kernel"]
        weight = weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T
        tensors |= {f"{theirs}.weight": weight.copy(), f"{theirs}.bias": PARAMS[f"{ours}/bias"]}
    kept = {name: x for name, x in tensors.items() if without not in name}
    safetensors.numpy.save_file(kept, folder / "model.safetensors")
    config = {"model_type": "vit", "hidden_size": 8, "num_hidden_layers": 1, "patch_size": 4}
    config |= {"num_attention_heads": 2, "intermediate_size": 32, "image_size": 8}
    config |= {"id2label": {"0": "crane", "1": "cat", "2": "crane"}}
    (folder / "config.json").write_text(json.dumps(config | changes))
    processor = {
        "size": {"shortest_edge": 10},
        "crop_size": 8,
        "resample": 3,
        "image_std": [0.2] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def test_everything_comes_from_the_source(tmp_path, capsys):
    model = vit_jax.load(save_hugging_face(tmp_path, hidden_act="gelu_new", patch_size=[4, 4]))
    assert model.module == MODULE.clone(norm_eps=1e-12, activation="gelu_tanh")
    assert_equal(model.weights, OURS)
    assert model.class_names == ["crane (0)", "cat", "crane (2)"]
    prep = model.preprocessing
    assert (prep.size, prep.crop_fraction, prep.interpolation) == ((8, 8), 0.8, "bicubic")
    assert prep.std == pytest.approx((0.2,) * 3)
    assert "are not needed" in (err := capsys.readouterr().err)
    assert "vit.pooler.dense.bias" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "swin"}, "its architecture is 'swin'"),
        ({"without": "layernorm_after"}, "block_0/mlp_norm/bias: missing"),
        ({"intermediate_size": 16}, r"expand/bias: \(32,\), where \(16,\) is needed"),
        ({"patch_size": [4, 2]}, "are not square"),
        ({"num_hidden_layers": 0}, "depend on layers that our ViT lacks"),
        ({"hidden_size": "wide"}, "malformed entry"),
        ({"num_hidden_layers": 10**9}, "1,000,000,000 blocks"),
    ],
)
def test_a_model_that_does_not_fit_is_explained(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        vit_jax.load(save_hugging_face(tmp_path, **options))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"architecture": "resnet18"}, "its architecture is 'resnet18'"),
        ({"architecture": "vit_base_patch16_rope_224"}, "is 'vit_base_patch16_rope_224'"),
        ({"global_pool": "max"}, "its global_pool is 'max'"),
        ({"model_args": {"global_pool": "max"}}, "its global_pool is 'max'"),
        ({"model_args": {"global_pool": "token", "in_chans": 1}}, "its in_chans is 1"),
        ({"model_args": {"in_chans": 3, "qk_norm": True}}, "its qk_norm is True"),
        ({"model_args": {"norm_layer": "rmsnorm"}}, r"the model_args norm_layer\."),
    ],
)
def test_a_timm_model_that_computes_something_else_is_refused(tmp_path, entries, message):
    config = {"architecture": "vit_tiny_patch16_224"} | entries
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        vit_jax.load(tmp_path)


@pytest.mark.parametrize(
    ("problem", "finish"),
    [("multi_label_classification", special.expit), ("regression", lambda logits: logits)],
)
def test_a_checkpoints_problem_type_decides_what_its_logits_mean(tmp_path, problem, finish):
    model = vit_jax.load(save_hugging_face(tmp_path, problem_type=problem))
    pixels = np.zeros((8, 8, 3), np.uint8)
    logits, found = model.outputs(pixels[None])[0], vars(model.predict(pixels))
    if "labels" in found:
        found = dict(zip(found["labels"], found["probabilities"], strict=True))
    assert_close([found[name] for name in model.class_names], list(finish(logits)))

    Image.fromarray(pixels).save(tmp_path / "a.png")
    label = "1;0;2" if problem == "regression" else "cat;crane (0)"
    (tmp_path / "a.csv").write_text(f"path,label\na.png,{label}\n")
    losses = {"regression": (logits - [1, 0, 2]) ** 2}.get(
        problem, -special.log_expit(logits * [1, 1, -1])
    )
    assert model.evaluate(tmp_path / "a.csv")["loss"] == pytest.approx(losses.mean(), rel=1e-4)


def test_timms_layer_scale_is_used_and_an_unknown_layer_is_refused(tmp_path):
    shapes = {"patch_embed.proj": (6, 3, 4, 4), "norm": (6,), "blocks.0.attn.qkv": (18, 6)}
    shapes |= {f"blocks.0.{name}": (6,) for name in ("norm1", "norm2")}
    shapes |= {f"blocks.0.{name}": (6, 6) for name in ("attn.proj", "mlp.fc1", "mlp.fc2")}
    tensors = {f"{name}.weight": np.ones(shape, "f") for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": np.ones(shape[0], "f") for name, shape in shapes.items()}
    tensors |= {"cls_token": np.ones((1, 1, 6), "f"), "pos_embed": np.ones((1, 5, 6), "f")}
    tensors |= {f"blocks.0.ls{n}.gamma": np.full(6, n, "f") for n in (1, 2)}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": {"num_heads": 3}}
    config["pretrained_cfg"] = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    weights = vit_jax.load(tmp_path).weights
    assert [weights[f"params/block_0/{name}_scale"][0] for name in ("attn", "mlp")] == [1, 2]
    tensors["gate.weight"] = np.ones(6, "f")
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"our ViT lacks \(gate\.weight\)"):
        vit_jax.load(tmp_path)


def test_cut_files_pickles_and_names_that_reach_outside_are_refused(tmp_path):
    file = save_hugging_face(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(InputError, match="cut short"):
        vit_jax.load(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="only as a pickle"):
        vit_jax.load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other"}}')
    with pytest.raises(InputError, match="not a file in its own folder"):
        vit_jax.load(tmp_path)


def test_a_refusal_by_the_hub_is_not_called_a_connection_problem(hub, monkeypatch):
    error = huggingface_hub.errors.LocalEntryNotFoundError("Please check your connection")
    error.__cause__ = OSError()
    error.__cause__.response = mock.Mock(status_code=404)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match=r"has no model no/such that you may read \(HTTP 404\)"):
        vit_jax.load("hf:no/such")


def test_dinov2s_swiglu_gates_with_the_first_half_of_its_fused_layer(tmp_path):
    save_hugging_face(tmp_path, "classifier", model_type="dinov2", use_swiglu_ffn=True)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    tensors = {n: x for n, x in tensors.items() if not re.search(r"0\.(intermediate|output)", n)}
    # Two thirds of 4 x 8 is 21, which DINOv2 rounds up to 24.
    shapes = {"mlp.weights_in.weight": (48, 8), "mlp.weights_in.bias": (48,)}
    shapes |= {"mlp.weights_out.weight": (8, 24), "mlp.weights_out.bias": (8,)}
    shapes |= {f"layer_scale{n}.lambda1": (8,) for n in (1, 2)}
    random = np.random.default_rng(0)
    own = {name: random.normal(size=shape).astype("f") for name, shape in shapes.items()}
    tensors |= {f"encoder.layer.0.{name}": x for name, x in own.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    model, images = vit_jax.load(tmp_path), jax.random.normal(jax.random.key(0), (1, 8, 8, 3))
    _, state = model.module.apply(model.variables, images, train=False, capture_intermediates=True)
    block = state["intermediates"]["block_0"]
    x = np.asarray(block["mlp_norm"]["__call__"][0])
    gate, value = np.split(x @ own["mlp.weights_in.weight"].T + own["mlp.weights_in.bias"], 2, -1)
    expected = (gate * special.expit(gate) * value) @ own["mlp.weights_out.weight"].T
    assert_close(block["mlp"]["__call__"][0], expected + own["mlp.weights_out.bias"], 1e-4)


def test_googles_npz_and_its_head_of_zeros(tmp_path, cli):
    block, attn = "Transformer/encoderblock_0", "MultiHeadDotProductAttention_1"
    layers = {"patches": "embedding", "norm": "Transformer/encoder_norm", "head": "head"}
    layers |= {
        "block_0/attn_norm": f"{block}/LayerNorm_0",
        "block_0/mlp_norm": f"{block}/LayerNorm_2",
    }
    layers |= {
        f"block_0/mlp/{n}": f"{block}/MlpBlock_3/Dense_{i}"
        for i, n in enumerate(("expand", "project"))
    }
    arrays = {
        "cls": PARAMS["cls_token"],
        "Transformer/posembed_input/pos_embedding": PARAMS["positions"],
    }
    for name, array in PARAMS.items():
        layer, _, part = name.rpartition("/")
        if layer in layers:
            arrays[f"{layers[layer]}/{part}"] = array
        elif layer.endswith("/out"):
            arrays[f"{block}/{attn}/out/{part}"] = (
                array.reshape(2, 4, 8) if part == "kernel" else array
            )
        elif layer:
            arrays[f"{block}/{attn}/{layer.split('/')[-1]}/{part}"] = array.reshape(
                *array.shape[:-1], 2, 4
            )
    np.savez(file := tmp_path / "ViT.npz", **arrays)
    model = vit_jax.load(file)
    assert model.module == MODULE.clone(activation="gelu_tanh")
    assert_equal(model.weights, OURS)

    np.savez(file, **(arrays | {"head/kernel": np.zeros((8, 3))}))
    status, _, err = cli("predict", file, "a.png")
    assert status == 2
    assert "To train a head" in err


def test_resizing_keeps_a_row_ramp_and_the_special_tokens():
    special = np.float32([[7], [9]])
    positions = np.concatenate([special, np.repeat(np.arange(14), 14)[:, None]])[None]
    for old, new in (((14, 14), (8, 12)), ((8, 12), (12, 8))):
        positions = resize_positions(positions, old, new)
        grid = positions[0, 2:, 0].reshape(new)
        np.testing.assert_array_equal(positions[0, :2], special)
        np.testing.assert_allclose(grid, np.tile(grid[:, :1], new[1]), atol=1e-5)
        assert (np.diff(grid[:, 0]) > 0.5).all()


@pytest.mark.slow
def test_logits_match_transformers(tmp_path, peer_python):
    subprocess.run([peer_python, ROOT / "tests/peers/library_models.py", tmp_path], check=True)
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 7
    for folder in folders:
        model, expected = vit_jax.load(folder), np.load(folder / "expected.npz")

        def logits(module, model=model, expected=expected):
            return jax.jit(lambda x: module.apply(model.variables, x, train=False))(
                expected["images"]
            )

        assert_close(logits(model.module), expected["output"])
        if folder.name == "vit":
            for wrong in ({"norm_eps": 1e-6}, {"activation": "gelu_tanh"}):
                assert np.abs(logits(model.module.clone(**wrong)) - expected["output"]).max() > 1e-5
