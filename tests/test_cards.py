"""What goes with an export: its card, a snippet that needs none of our code, and no path."""

import json
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import vit_jax
from tests.support import ROOT, assert_close, random_variables
from vit_jax.export import export
from vit_jax.inference import Classifier
from vit_jax.messages import InputError
from vit_jax.models import ConvStem, Mlp, ModernViT, ResNet, ViT, specs
from vit_jax.workdir.metadata import Metadata

VIT = ViT(3, patch_size=4, width=8, depth=2, num_heads=2)
NAMES = ["a", "b c", "猫"]
EXPRESSIBLE = {
    "vit": (VIT.clone(whiten=True), {"resize": "squash"}),
    "dinov2": (VIT.clone(layer_scale=True, pool="cls+mean"), {"crop_fraction": 0.875}),
    "registers": (ModernViT(3, 4, 8, 1, 2, registers=2), {"interpolation": "bicubic"}),
}


def classifier(module, task="classification", **preprocessing):
    preprocessing = {"size": [16, 16], "mean": [0.4, 0.5, 0.6], "std": [0.2] * 3} | preprocessing
    variables = random_variables(module, np.zeros((1, *preprocessing["size"], 3), "f"), train=False)
    metadata = Metadata(task, specs.to_spec(module), preprocessing, NAMES)
    return Classifier(module, flatten_dict(variables, sep="/"), metadata)


@pytest.fixture
def photo(tmp_path):
    """Stored on its side, as a phone would."""
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 3), dtype=np.uint8)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(pixels).resize((61, 37)).save(tmp_path / "photo.jpg", exif=exif)
    return tmp_path / "photo.jpg"


def run_snippet(card, *arguments, python=sys.executable):
    (code,) = re.findall("```python\n(.*?)```", card.read_text(encoding="utf-8"), re.DOTALL)
    code = f"import sys; sys.modules['vit_jax'] = sys.modules['jax'] = None\n{code}"
    command = [python, "-X", "utf8", "-c", code, *arguments]
    return subprocess.check_output(command, cwd=card.parent, encoding="utf-8").splitlines()


def assert_same_answer(lines, model, photo):
    expected, found = model.predict(photo), [line.split(" ", 1) for line in lines]
    assert [name for _, name in found] == expected.labels
    assert_close([float(chance) for chance, _ in found], expected.probabilities, 1e-4)


@pytest.mark.parametrize(
    "form", ["safetensors", "transformers", pytest.param("onnx", marks=pytest.mark.slow)]
)
def test_an_export_has_a_card_and_no_path(form, trained, colours, tmp_path, cli):
    if form == "onnx":
        pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    out = tmp_path / ("model.onnx" if form == "onnx" else "model")
    assert cli("export", trained, f"--format={form}", f"--out={out}")[0] == 0
    (card,) = tmp_path.rglob("*.md")
    assert '["blue", "green", "red"]' in card.read_text(encoding="utf-8")
    assert "| test accuracy | 100.00% |" in card.read_text(encoding="utf-8")
    content = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert not [x for x in (colours.parent, ROOT, sys.prefix) if str(x).encode() in content]
    if form == "safetensors":
        assert "params/head/bias (3,)" in run_snippet(card)


def test_elsewhere_an_export_must_be_given_its_data(trained, tmp_path, cli, monkeypatch):
    cli("export", trained, "--format=safetensors", f"--out={tmp_path}/model")
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path / "another machine"))
    status, _, err = cli("evaluate", tmp_path / "model")
    assert (status, "--data=SOURCE" in err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("resize", ["crop", "squash", "pad"])
def test_the_onnx_snippet_gives_our_answer(resize, photo, tmp_path):
    onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
    model = classifier(VIT, size=[12, 16], resize=resize, crop_fraction=0.875)
    export(model, "onnx", file := tmp_path / "it's.onnx")
    assert_same_answer(run_snippet(tmp_path / "it's.onnx.md", photo), model, photo)
    stored = {each.key: each.value for each in onnx.load(file).metadata_props}
    assert not json.loads(stored["preprocessing"]).keys() & {"mean", "std"}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_the_librarys_pipeline_gives_our_answer(name, photo, tmp_path, peer_python):
    model = classifier(EXPRESSIBLE[name][0], **EXPRESSIBLE[name][1])
    export(model, "transformers", folder := tmp_path / "model")
    assert_same_answer(run_snippet(folder / "README.md", photo, python=peer_python), model, photo)
    assert_close(*(each.predict(photo).probabilities for each in (vit_jax.load(folder), model)))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (VIT.clone(pool="mean"), "model.pool=mean"),
        (VIT.clone(stem=ConvStem((4,))), "a convolutional stem"),
        (ModernViT(3, 4, 8, 1, 2, positions="rope"), "model.positions=rope"),
        (ResNet(3, ConvStem((4,))), "a ResNet"),
    ],
)
def test_what_the_library_cannot_express_is_refused_by_name(module, message, tmp_path):
    with pytest.raises(InputError, match=f"cannot express {message}"):
        export(classifier(module), "transformers", tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_weights_of_an_edited_model_are_not_passed_off_as_a_vit(tmp_path):
    edited = mock.patch.object(Mlp, "activate", lambda self, x: abs(x))
    with edited, pytest.raises(InputError, match="the edits to this model's code"):
        export(classifier(VIT), "transformers", tmp_path / "model")
