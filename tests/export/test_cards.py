"""What goes with an export: its card, a snippet that needs none of our code, and no path."""

import dataclasses
import itertools
import json
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

import vit_jax
from tests.support import ROOT, assert_close, random_variables, tiny_config
from vit_jax import registry
from vit_jax.config.keys import default_config, flatten
from vit_jax.data.neighbours import unit
from vit_jax.export import export
from vit_jax.inference import Classifier
from vit_jax.inference.familiarity import Familiarity
from vit_jax.messages import InputError
from vit_jax.models import ConvStem, Mlp, ModernViT, ResNet, ViT, blocks
from vit_jax.tasks.regression import Values
from vit_jax.workdir import code
from vit_jax.workdir import modules as specs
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
    kind = registry.find(registry.TASKS[task]) if task in registry.TASKS else Values
    metadata = Metadata(task, specs.to_spec(module), preprocessing, NAMES)
    return Classifier(module, flatten_dict(variables, sep="/"), metadata, kind(names=NAMES))


@pytest.fixture
def photo(tmp_path):
    """Stored on its side, as a phone would."""
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 3), dtype=np.uint8)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(pixels).resize((61, 37)).save(tmp_path / "photo.jpg", exif=exif)
    return tmp_path / "photo.jpg"


def run_snippet(card, *arguments, python=sys.executable):
    alone = "import sys; sys.modules['vit_jax'] = sys.modules['jax'] = None\n"
    command = [python, "-X", "utf8", "-c", alone + shown(card)[1]["python"], *arguments]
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


def shown(card):
    """The table's rows and the code blocks, as a Markdown parser finds them."""
    tokens = MarkdownIt().enable("table").parse(ModelCard.load(card).text)
    cells = [
        "".join(piece.content for piece in token.children if piece.type == "text")
        for before, token in itertools.pairwise(tokens)
        if before.type == "td_open"
    ]
    fences = {token.info: token.content for token in tokens if token.type == "fence"}
    return dict(zip(cells[::2], cells[1::2], strict=True)), fences


def accuracy_on(folder, predict):
    files = sorted(folder.glob("*/*.png"))
    return f"{np.mean([predict(file) == file.parent.name for file in files]):.2%}"


@pytest.fixture
def edited_model(monkeypatch):
    """After this is called, every MLP drowns what it is added to."""

    def edit():
        monkeypatch.setitem(code._package_files(), "vit_jax/models/blocks.py", "another hash")
        monkeypatch.setitem(blocks.ACTIVATIONS, "gelu", lambda x: jnp.full_like(x, 1e3))

    return edit


def test_under_changed_code_the_card_has_the_exports_own_score(
    trained, colours, tmp_path, cli, edited_model
):
    edited_model()
    flags = ("--format=safetensors", f"--out={tmp_path}/out", "--allow-changed-code")
    assert cli("export", trained, *flags)[0] == 0
    model = vit_jax.load(tmp_path / "out")
    actual = accuracy_on(colours / "test", lambda file: model.predict(file).labels[0])
    assert shown(tmp_path / "out/README.md")[0]["test accuracy"] == actual != "100.00%"


def test_without_the_data_a_card_has_only_scores_that_still_hold(
    workdir, tmp_path, cli, edited_model
):
    stored = Metadata.read(workdir)
    stored.config["data.source"] = str(tmp_path / "a client")
    stored.write(workdir)
    command = ("export", workdir, "--format=safetensors", "--allow-changed-code")
    cli(*command, f"--out={tmp_path}/same")
    assert shown(tmp_path / "same/README.md")[0]["test accuracy"] == "100.00%"
    edited_model()
    assert cli(*command, f"--out={tmp_path}/edited")[0] == 0
    text = (card := tmp_path / "edited/README.md").read_text()
    assert (shown(card)[0], "code has changed" in text, "a client" in text) == ({}, True, False)


@pytest.mark.parametrize("cause", ["checkpoint", "precision", "other code"])
def test_scores_that_may_be_of_another_model_are_measured_again(
    cause, workdir, tmp_path, cli, monkeypatch
):
    results = json.loads((workdir / "results.json").read_text())
    (workdir / "results.json").write_text(json.dumps(results | {"test_loss": 123.0}))
    if cause == "checkpoint":
        shutil.rmtree(workdir / f"checkpoints/{results['step']}")
    elif cause == "precision":
        (stored := Metadata.read(workdir)).config["transfer.precision"] = "bfloat16"
        stored.write(workdir)
    else:
        monkeypatch.setitem(code._package_files(), "vit_jax/tasks/classification.py", "another")
    assert cli("export", workdir, "--format=safetensors", f"--out={tmp_path}/out")[0] == 0
    loss = vit_jax.load(tmp_path / "out").evaluate()["loss"]
    assert float(shown(tmp_path / "out/README.md")[0]["test loss"]) == pytest.approx(loss, 1e-3)


@pytest.mark.slow
def test_an_int8_card_has_the_scores_of_its_file(trained, colours, tmp_path, cli):
    onnxruntime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    cli("export", trained, "--format=onnx", "--precision=int8", f"--out={tmp_path}/a.onnx")
    session, losses = onnxruntime.InferenceSession(tmp_path / "a.onnx"), []
    for file in colours.glob("test/*/*.png"):
        pixels = np.float32(vit_jax.load(trained).preprocessing.fit(Image.open(file)))[None]
        label = ["blue", "green", "red"].index(file.parent.name)
        losses.append(-np.log(session.run(None, {"pixels": pixels})[0][0, label]))
    assert shown(tmp_path / "a.onnx.md")[0]["test loss"] == f"{np.mean(losses):.4g}"


@pytest.mark.slow
def test_the_cards_command_runs_a_model_with_own_code(colours, tmp_path, cli, monkeypatch):
    (own := tmp_path / "own").mkdir()
    (own / "card_helper.py").write_text("SCORE = 'a|b <i>*c*</i> [d](e)'\n")
    (task := own / "task.py").write_text(
        "from card_helper import SCORE\nfrom vit_jax.tasks import Classification\n"
        "class Mine(Classification):\n"
        "  def scores(self, *x): return super().scores(*x) | {SCORE: 0.5}\n"
    )
    attention = shutil.copy(ROOT / "examples/temperature.py", own / "first.py")
    keys = {"task": f"{task}:Mine", "model.attention": f"{attention}:TemperatureAttention"}
    vit_jax.train(tiny_config(colours, keys), tmp_path / "run")
    renamed = attention.rename(own / "it's $(a) ``` b.py")
    flags = ("--format=safetensors", f"--code={renamed}", f"--code={task}")
    assert cli("export", tmp_path / "run", *flags, f"--out={tmp_path}/out")[0] == 0
    shutil.rmtree(own)

    monkeypatch.chdir(tmp_path / "out")
    shutil.copy(colours / "test/red/0.png", "image.jpg")
    scores, fences = shown(tmp_path / "out/README.md")
    assert scores["test a|b <i>*c*</i> [d](e)"] == "0.5"
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {fences['bash']}"], text=True)
    assert words.splitlines() == shlex.split(fences["bash"])
    status, out, _ = cli(*words.splitlines()[1:])
    assert (status, "red" in out) == (0, True)


@pytest.mark.parametrize(
    ("form", "library"), [("safetensors", "annotated-vit"), ("transformers", "transformers")]
)
def test_the_hub_reads_the_cards_header(form, library, tmp_path):
    model, names = classifier(VIT), ["```", "a\n---\nlicense: mit", "<b>"]
    config = flatten(default_config()) | {"init_from": "hf:facebook/dinov2-small@main"}
    metadata = dataclasses.replace(model.metadata, class_names=names, config=config)
    model = dataclasses.replace(model, metadata=metadata)
    export(model, form, tmp_path / "out")
    assert ModelCard.load(tmp_path / "out/README.md").data.to_dict() == {
        "library_name": library,
        "pipeline_tag": "image-classification",
        "base_model": "facebook/dinov2-small",
        "tags": ["annotated-vit"],
    }
    assert json.loads(shown(tmp_path / "out/README.md")[1]["json"]) == names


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
def test_an_onnx_file_tells_the_unfamiliar_only_when_asked(photo, tmp_path):
    runtime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    model = classifier(VIT)
    features = model.embed(list(model.preprocessing.noise(12)))
    model.familiarity = Familiarity(unit(features), np.float32([0.99]))
    export(model, "onnx", tmp_path / "plain.onnx")
    assert len(runtime.InferenceSession(tmp_path / "plain.onnx").get_outputs()) == 1
    export(model, "onnx", file := tmp_path / "a.onnx", familiarity=True)
    pixels, ours = np.float32(model.prepare(photo))[None], model.predict(photo)
    assert_close(
        runtime.InferenceSession(file).run(["familiarity"], {"pixels": pixels})[0][0],
        ours.familiarity,
    )
    assert not ours.familiar and "is unlike those" in str(
        run_snippet(tmp_path / "a.onnx.md", photo)
    )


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


def test_an_export_that_was_rounded_to_bfloat16_loads(tmp_path):
    """The hub has many such checkpoints, and the oldest safetensors could not read them."""
    export(model := classifier(VIT), "transformers", folder := tmp_path / "model")
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    file.write_bytes(
        safetensors.numpy.save({n: x.astype(jnp.bfloat16) for n, x in tensors.items()})
    )
    name = "params/head/kernel"
    expected = np.float32(model.weights[name].astype(jnp.bfloat16))
    np.testing.assert_array_equal(vit_jax.load(folder).weights[name], expected)
