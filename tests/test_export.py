import functools
import json

import numpy as np
import pytest

import vit_jax
from tests.support import assert_equal, random_variables
from vit_jax.export import export
from vit_jax.inference import Classifier
from vit_jax.messages import InputError
from vit_jax.models import ConvStem, EncoderBlock, ModernViT, ResNet, ViT, specs
from vit_jax.models.swiglu import SwiGlu
from vit_jax.workdir.metadata import Metadata


def test_a_safetensors_folder_loads_and_is_checked(trained, tmp_path, cli):
    command = ("export", trained, "--format=safetensors", f"--out={tmp_path}/out")
    assert cli(*command)[0] == 0
    assert_equal(vit_jax.load(tmp_path / "out").weights, vit_jax.load(trained).weights)
    assert json.loads(cli("evaluate", tmp_path / "out", "--json")[1])["accuracy"] == 1
    assert "exists already" in cli(*command)[2]

    file = tmp_path / "out/weights.safetensors"
    (usual := tmp_path / "usual").touch()
    assert file.stat().st_mode == usual.stat().st_mode
    good = file.read_bytes()
    for bad in (good[:-1], good[:-1] + bytes([good[-1] ^ 1])):
        file.write_bytes(bad)
        with pytest.raises(InputError, match="is damaged"):
            vit_jax.load(tmp_path / "out")


GATED = functools.partial(EncoderBlock, mlp_cls=SwiGlu)
VIT = ViT(3, patch_size=2, width=8, depth=2, num_heads=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [
        VIT.clone(whiten=True, head="mlp", distill_token=True),
        VIT.clone(num_classes=0, pool="cls+mean", layer_scale=True),
        VIT.clone(pool="mean", stem=ConvStem((4,), (1,), "group", 2), activation="gelu_tanh"),
        ResNet(3, ConvStem((4, 8), (1, 2), whiten_stride=1)),
        ModernViT(3, 2, 8, 1, 2, positions="relative", registers=2, qk_norm=True, block_cls=GATED),
        ModernViT(3, 2, 8, 1, 2, positions="rope", pool="attention", patch_dropout=0.5),
        ModernViT(3, 2, 8, 1, 2, positions="sincos", patch_overlap=1, whiten=True),
    ],
    ids=["distilled", "headless", "hybrid", "resnet", "relative", "rope", "sincos"],
)
def test_onnx_runtime_gives_our_outputs(module, tmp_path):
    from flax.traverse_util import flatten_dict

    onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    weights = flatten_dict(
        random_variables(module, np.zeros((1, 8, 16, 3), "f"), train=False), sep="/"
    )
    names = ["a", "b", "猫"][: module.num_classes]
    model = Classifier(
        module, weights, Metadata("classification", specs.to_spec(module), {"size": [8, 16]}, names)
    )
    export(model, "onnx", tmp_path / "model.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == names
    pixels = np.random.default_rng(1).integers(256, size=(5, 8, 16, 3), dtype=np.uint8)
    (actual,) = session.run(None, {"pixels": np.float32(pixels)})
    expected = [p.probabilities for p in model.predict(pixels)] if names else model.embed(pixels)
    np.testing.assert_allclose(-np.sort(-actual) if names else actual, expected, atol=1e-4)
