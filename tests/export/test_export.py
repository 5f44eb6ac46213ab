import functools
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import vit_jax
from tests.support import ROOT, assert_equal, random_variables
from vit_jax.export import drafts_for, export
from vit_jax.inference import Classifier, onnx_graph
from vit_jax.messages import InputError, RunError
from vit_jax.models import ConvStem, EncoderBlock, ModernViT, ResNet, ViT
from vit_jax.models.swiglu import SwiGlu
from vit_jax.tasks import Classification
from vit_jax.workdir import modules as specs
from vit_jax.workdir.metadata import Metadata


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "out"
    export(vit_jax.load(trained), "safetensors", out)
    return out


def test_a_safetensors_folder_has_the_runs_weights(trained, exported):
    assert_equal(vit_jax.load(exported).weights, vit_jax.load(trained).weights)


def test_a_safetensors_folder_finds_the_runs_data(exported, cli):
    assert json.loads(cli("evaluate", exported, "--json")[1])["accuracy"] == 1


def test_an_export_does_not_replace_an_earlier_one(trained, exported, cli):
    assert (
        "exists already" in cli("export", trained, "--format=safetensors", f"--out={exported}")[2]
    )


def test_exported_weights_have_the_usual_permissions(exported, tmp_path):
    (usual := tmp_path / "usual").touch()
    assert (exported / "weights.safetensors").stat().st_mode == usual.stat().st_mode


def test_damaged_exported_weights_are_refused(exported, tmp_path):
    file = shutil.copytree(exported, tmp_path / "out") / "weights.safetensors"
    good = file.read_bytes()
    for bad in (good[:-1], good[:-1] + bytes([good[-1] ^ 1])):
        file.write_bytes(bad)
        with pytest.raises(InputError, match="is damaged"):
            vit_jax.load(tmp_path / "out")


@pytest.mark.parametrize("taken", ["model.onnx", "model.onnx.md", "model.onnx.data"])
def test_an_export_replaces_no_file(taken, trained, tmp_path, cli):
    (tmp_path / taken).write_text("Someone's work.")
    status, _, said = cli("export", trained, "--format=onnx", f"--out={tmp_path}/model.onnx")
    assert (status, "exists already" in said) == (2, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["Someone's work."]


def test_a_file_that_appears_during_an_export_is_not_replaced(tmp_path):
    out = tmp_path / "model.onnx"
    with pytest.raises(InputError, match="exists already"), drafts_for(out) as scratch:
        (scratch / out.name).write_text("The export.")
        out.write_text("Someone's work.")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["Someone's work."]


def test_a_good_export_removes_the_draft_that_a_kill_left_for_its_path(tmp_path):
    abandoned = {}
    for name in ("mine", "another"):
        with drafts_for(tmp_path / name) as scratch:
            abandoned[name] = scratch
        scratch.mkdir()
    with drafts_for(tmp_path / "mine"):
        pass
    assert list(tmp_path.iterdir()) == [abandoned["another"]]


STOPPED = """
import os, signal, sys
import vit_jax.export
from vit_jax.cli import main

# A job in the background inherits some signals as ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
vit_jax.export.card_of = lambda *_: os.kill(os.getpid(), int(sys.argv[1])) or "A card."
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    "name",
    [
        "SIGTERM",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("SIGINT", "SIGHUP", "SIGUSR2")),
    ],
)
@pytest.mark.slow
def test_a_signal_during_an_export_leaves_nothing(name, trained, tmp_path):
    number, flags = int(getattr(signal, name)), ["--format=safetensors", f"--out={tmp_path}/out"]
    command = [sys.executable, "-c", STOPPED, str(number), "export", trained, *flags]
    done = subprocess.run(command, cwd=ROOT)
    assert (done.returncode, list(tmp_path.iterdir())) == (128 + number, [])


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
        ModernViT(3, 2, 8, 1, 2, patch_pool=2),
    ],
    ids=["distilled", "headless", "hybrid", "resnet", "relative", "rope", "sincos", "pooled"],
)
def test_onnx_runtime_gives_our_outputs(module, tmp_path):
    from flax.traverse_util import flatten_dict

    onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    weights = flatten_dict(
        random_variables(module, np.zeros((1, 8, 16, 3), "f"), train=False), sep="/"
    )
    names = ["a", "b", "猫"][: module.num_classes]
    model = Classifier(
        module,
        weights,
        Metadata("classification", specs.to_spec(module), {"size": [8, 16]}, names),
        Classification(names=names),
    )
    export(model, "onnx", tmp_path / "model.onnx")

    import onnx

    onnx.checker.check_model(stored := onnx.load(tmp_path / "model.onnx"), full_check=True)
    opsets = [(each.domain, each.version) for each in stored.opset_import]
    assert (opsets, stored.ir_version) == ([("", 17)], 8)
    assert "Dropout" not in {node.op_type for node in stored.graph.node}

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == names
    pixels = np.random.default_rng(1).integers(256, size=(5, 8, 16, 3), dtype=np.uint8)
    (actual,) = session.run(None, {"pixels": np.float32(pixels)})
    expected = [p.probabilities for p in model.predict(pixels)] if names else model.embed(pixels)
    np.testing.assert_allclose(-np.sort(-actual) if names else actual, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_weights_too_large_for_one_file_go_beside_it(precision, trained, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    model, pixels = vit_jax.load(trained), np.full((1, 8, 8, 3), 200, np.uint8)
    monkeypatch.setattr(onnx_graph, "MAX_INLINE_BYTES", 0)
    export(model, "onnx", tmp_path / "first/model.json", precision=precision)

    folder = (tmp_path / "first").rename(tmp_path / "moved")
    assert sorted(x.suffix for x in folder.iterdir()) == [".data", ".json", ".md"]
    assert "model.json.data" in (folder / "model.json.md").read_text()
    session = onnxruntime.InferenceSession(folder / "model.json")
    (actual,) = session.run(None, {"pixels": np.float32(pixels)})
    expected = model.predict(pixels[0]).probabilities
    np.testing.assert_allclose(
        -np.sort(-actual[0]), expected, atol=0.05 if precision == "int8" else 1e-5
    )


@pytest.mark.slow
def test_it_is_the_written_file_that_is_checked(trained, tmp_path, monkeypatch):
    onnx_ir = pytest.importorskip("onnx_ir", reason="needs the onnx extra")
    monkeypatch.setattr(onnx_ir, "save", lambda graph, file, **_: file.write_bytes(b"damaged"))
    with pytest.raises(RunError, match="cannot run this model"):
        export(vit_jax.load(trained), "onnx", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
