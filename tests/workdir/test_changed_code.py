"""A run knows the code that made it."""

import json
import shutil
import subprocess
from unittest import mock

import flax.linen as nn
import jax.numpy as jnp
import pytest
from flax.traverse_util import flatten_dict

import vit_jax
from tests import support
from tests.support import ctrl_c_at, tiny_config, tiny_flags
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.models import blocks
from vit_jax.tasks import Classification
from vit_jax.training.build import prepare
from vit_jax.workdir import code
from vit_jax.workdir.changed_code import ReferenceOutputs
from vit_jax.workdir.metadata import Metadata
from vit_jax.workdir.same_outputs import require_same_outputs

EDITED = "vit_jax/models/blocks.py"


@pytest.fixture
def edited_comment(monkeypatch):
    monkeypatch.setitem(code._package_files(), EDITED, "another hash")


def test_an_edited_comment_stops_nobody(cli, workdir, colours, edited_comment):
    assert cli("predict", workdir, colours / "test/red/0.png")[::2] == (0, "")
    status, _, err = cli(*tiny_flags(colours, workdir))
    assert (status, f"{EDITED} changed" in err, "is finished" in err) == (0, True, True)


def test_an_edit_stops_loads_and_reruns_until_it_is_allowed(
    cli, workdir, colours, tmp_path, edited_comment, monkeypatch
):
    cli("export", workdir, "--format=safetensors", f"--out={tmp_path}/out")
    monkeypatch.setitem(code._package_files(), EDITED, "a third hash")
    monkeypatch.setitem(blocks.ACTIVATIONS, "gelu", jnp.tanh)
    shutil.rmtree(workdir / "checkpoints/12")
    before, training = support.snapshot(workdir), tiny_flags(colours, workdir)
    for command in (["evaluate", workdir], ["evaluate", tmp_path / "out"], training):
        status, out, err = cli(*command)
        assert (status, out, EDITED in err, "--allow-changed-code" in err) == (2, "", True, True)
    assert support.snapshot(workdir) == before

    loss = json.loads(cli(*training, "--allow-changed-code")[1])["test_loss"]
    model = vit_jax.load(workdir)
    assert model.evaluate()["loss"] == pytest.approx(loss, rel=1e-4)
    assert [entry["from_step"] for entry in model.metadata.code] == [0, 10]


@pytest.mark.slow
def test_an_edited_loss_stops_a_rerun_but_not_a_load(cli, colours, tmp_path):
    (tmp_path / "helper.py").write_text("GAIN = 1\n")
    text = "import helper\nfrom vit_jax.tasks import Classification\nclass X(Classification):\n"
    text += "  def loss(self, x, t): return super().loss(x, helper.GAIN * t)\n"
    (file := tmp_path / "mine.py").write_text(text)
    with ctrl_c_at(1):
        vit_jax.train(tiny_config(colours, {"task": f"{file}:X"}), run := tmp_path / "run")
    assert {"mine.py", "helper.py"} <= {copy.name for copy in run.glob("code/*/*")}

    rerun = [*tiny_flags(colours, run, {"task": f"{file}:X"}), "--dry-run"]
    file.write_text(f'"""Now with a docstring."""\n{text}# And a comment.')
    assert cli(*rerun)[0] == 0
    file.write_text(text.replace("(x, helper", "(2 * x, helper"))
    status, _, err = cli(*rerun)
    assert (status, "What changed:\n  mine.py" in err) == (2, True)
    assert vit_jax.load(run, code=file).class_names == ["blue", "green", "red"]


def test_features_are_computed_again_after_an_edit(workdir, colours, monkeypatch):
    def computed():
        keys = {"init_from": workdir, "data.source": colours, "data.image_size": ""}
        run = ImageRunner.run
        with mock.patch.object(ImageRunner, "run", autospec=True, side_effect=run) as compute:
            experiment = prepare(vit_jax.load_config("linear_probe", keys))
            assert len(experiment.probe.train_outputs) == 30
        return compute.called

    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(workdir / "cache"))
    assert [computed(), computed()] == [True, False]
    monkeypatch.setitem(blocks.ACTIVATIONS, "gelu", jnp.tanh)
    assert computed()


def test_keys_and_fields_newer_than_a_run_count_as_their_defaults(cli, workdir, colours):
    stored = Metadata.read(workdir)
    del stored.config["train.label_smoothing"], stored.model["norm_eps"]
    stored.write(workdir)
    status, _, err = cli(*tiny_flags(colours, workdir, {"train.label_smoothing": 0.1}))
    assert (status, "train.label_smoothing: 0.0 -> 0.1" in err) == (2, True)
    shutil.rmtree(workdir / "checkpoints/12")
    assert cli(*tiny_flags(colours, workdir))[0] == 0
    assert Metadata.read(workdir).config["train.label_smoothing"] == 0


def test_the_commit_and_the_diff_rebuild_the_checkout(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True)

    (package := tmp_path / "vit_jax").mkdir()
    (package / "__init__.py").write_text("a = 1\n")
    git("init", "-q")
    monkeypatch.setattr(code, "PACKAGE", package)
    assert code.Code({}).write(tmp_path / "run")["commit"] is None  # As when it is installed.
    git("add", "."), git("commit", "-qm", "First")
    for name in ("__init__.py", "new.py"):
        (package / name).write_text("a = 2\n")
    entry = code.Code({}).write(tmp_path / "run")
    git("checkout", "-q", "."), (package / "new.py").unlink()
    git("apply", f"run/code/{entry['source']}/uncommitted.diff")
    assert entry["commit"] == git("rev-parse", "HEAD").strip()
    assert [file.read_text() for file in package.glob("*.py")] == ["a = 2\n"] * 2


@pytest.mark.parametrize("same_jax", [True, False])
def test_bfloat16_layers_may_round_differently_but_may_not_change(workdir, same_jax):
    class Half(nn.Module):
        gain: float = 1.0

        @nn.compact
        def __call__(self, images, *, train):
            return self.gain * nn.Dense(3, dtype="bfloat16")(images.mean(axis=(1, 2)))

    variables = support.random_variables(Half(), jnp.ones((1, 8, 8, 3)), train=False)
    weights, metadata = flatten_dict(variables, sep="/"), Metadata.read(workdir)
    stored = ReferenceOutputs(Half(), metadata, Classification()).of(weights)
    stored["outputs"]["outputs"] = [x * (1 + 2**-7) for x in stored["outputs"]["outputs"]]
    if not same_jax:
        stored["operations"] = {"0.0.1": "others"}
    require_same_outputs(
        ReferenceOutputs(Half(), metadata, Classification()), stored, weights, "it"
    )
    edited = ReferenceOutputs(Half(1.03 if same_jax else 3.0), metadata, Classification())
    with pytest.raises(vit_jax.InputError, match="code has changed"):
        require_same_outputs(edited, stored, weights, "it")


def test_moved_files_count_as_unchanged():
    now = code.Code({})
    before = {name.replace("models/", "layers/"): x for name, x in now.files.items()}
    assert now.changed_since(before) == []
