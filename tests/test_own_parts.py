"""The user's own models, layers, optimisers and tasks, named in the config."""

import csv
import io
import json
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.support import ROOT, TINY, assert_close, ctrl_c_at, logged, tiny_config, tiny_flags
from vit_jax.config.keys import flatten
from vit_jax.messages import InputError
from vit_jax.tasks import Classification
from vit_jax.training.build import prepare
from vit_jax.workdir.metadata import Metadata
from vit_jax.workdir.rebuilding import attributes_of, stored_task

TEMPERATURE, MIXER, REGRESSION = (
    ROOT / "examples" / f"{name}.py" for name in ("temperature", "mixer", "regression")
)
HEADER = """
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
from vit_jax.models import Attention, EncoderBlock, Mlp, ViT
from vit_jax.tasks import Classification, Task
"""
SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "optimizer.warmup_epochs": 0}
SGD |= {"optimizer.weight_decay": 0, "augment.crop_padding": 0, "augment.flip": "none"}


def own(folder, text):
    (file := folder / "mine.py").write_text(HEADER + text)
    return file


@pytest.mark.slow
def test_a_learned_temperature_learns_resumes_and_is_used(cli, colours, tmp_path):
    keys = {"model.attention": f"{TEMPERATURE}:TemperatureAttention", "model.temperature": 2}
    with ctrl_c_at(4):
        vit_jax.train(tiny_config(colours, keys), run := tmp_path / "run")
    results = json.loads(cli(*tiny_flags(colours, run, keys))[1])
    status, _, err = cli("evaluate", run)
    assert (status, "--code=temperature.py" in err) == (2, True)
    (copy,) = run.glob("code/*/temperature.py")
    assert copy.read_bytes() == TEMPERATURE.read_bytes()

    code = f"--code={shutil.copy(copy, tmp_path / 'renamed.py')}"
    assert cli("export", run, "--format=safetensors", f"--out={tmp_path}/out", code)[0] == 0
    scores = json.loads(cli("evaluate", tmp_path / "out", "--json", code)[1])
    assert scores["loss"] == pytest.approx(results["test_loss"], rel=1e-4)
    learned = vit_jax.load(run, code=TEMPERATURE).weights["params/block_0/attn/log_temperature"]
    assert 1e-3 < np.abs(learned - np.log(2)).max() < 0.2


@pytest.mark.slow
def test_a_mixer_trains_is_explained_and_carries_a_probe(cli, colours, tmp_path):
    keys = {key: value for key, value in TINY.items() if key != "model.num_heads"}
    keys |= {"model.name": f"{MIXER}:Mixer", "model.token_hidden": 8, "data.source": colours}
    run = tmp_path / "run"
    assert vit_jax.train(vit_jax.load_config("mini_vit", keys), run)["test_accuracy"] == 1
    model, image = vit_jax.load(run, code=MIXER), colours / "test/red/0.png"
    assert (model.module.width, model.module.token_hidden, model.module.mlp_ratio) == (16, 8, 4)
    assert "model.num_heads" not in model.metadata.config
    assert model.embed(image).shape == (16,)
    assert cli("explain", run, image, f"--out={tmp_path}/a.png", f"--code={MIXER}")[0] == 0

    keys = {"init_from": run, "data.source": colours, "data.image_size": ""}
    probe = vit_jax.load_config("linear_probe", keys | {"runtime.tensorboard": False})
    loss = vit_jax.train(probe, tmp_path / "probe", code=MIXER)["test_loss"]
    assert vit_jax.load(tmp_path / "probe", code=MIXER).evaluate()["loss"] == pytest.approx(
        loss, 1e-4
    )


@pytest.mark.slow
def test_regression_from_a_table_through_every_command(cli, tmp_path):
    levels = np.linspace(-40, 40, 40).round(2)  # No two images share a label.
    for n, level in enumerate(levels):
        Image.new("L", (8, 8), int(128 + 2 * level)).save(tmp_path / f"{n}.png")
    rows = "".join(f"{n}.png,{level}\n" for n, level in enumerate(levels))
    (table := tmp_path / "levels.csv").write_text("path,label\n" + rows)
    keys = {"task": f"{REGRESSION}:Regression", "train.epochs": 40, "augment.crop_padding": 0}
    keys |= {"train.eval_every_epochs": 0, "train.checkpoint_every": 500, "loss.delta": 2}
    results = json.loads(cli(*tiny_flags(table, run := tmp_path / "run", keys))[1])
    assert results["val_r2"] > 0.9
    assert 1 < results["val_examples"] < 10  # About a tenth, and not one for each label.
    assert "train_mean_error" in logged(run)[0]

    code = f"--code={REGRESSION}"
    (row,) = csv.DictReader(io.StringIO(cli("predict", run, tmp_path / "5.png", "--csv", code)[1]))
    assert float(row["value"]) == pytest.approx(levels[5], abs=6)
    assert f"r2 {results['val_r2']:.4g}" in cli("evaluate", run, code)[1]
    assert cli("report", run, f"--out={tmp_path}/r.html", code) == (
        0,
        f"Wrote {tmp_path}/r.html\n",
        "",
    )
    assert "<th>val mean error" in (tmp_path / "r.html").read_text()


def first_update(experiment):
    state = experiment.step.initial_state()
    before = jax.tree.map(np.array, jax.device_get(state.variables()))
    state, metrics = experiment.step(state, next(experiment.batches(range(1))))
    return before, state.variables(), metrics


def descended(experiment, before, loss):
    """One plain step of SGD on the real examples of the first batch, all at once."""
    batch = experiment.loader.read(experiment.loader.sampler.rows(0))
    images = experiment.data.preprocessing.normalize(batch["pixels"])
    value, grads = jax.jit(jax.value_and_grad(loss))(before, images, batch["targets"])
    return jax.tree.map(lambda x, g: x - 0.1 * g, before, grads), value


@pytest.mark.slow
def test_a_whole_batch_loss_sees_every_real_example_of_every_pass_and_device(colours, tmp_path):
    file = own(
        tmp_path,
        """
class Contrastive(Classification):
    whole_batch = True
    def loss(self, outputs, targets):
        alike = jax.nn.log_softmax(outputs @ outputs.T)
        return {"loss": -(alike * (targets @ targets.T)).mean(), "seen": len(outputs)}
""",
    )
    keys = SGD | {"task": f"{file}:Contrastive", "train.batch_size": 8}  # Of 8, 8, 7 and 7.
    experiment = prepare(
        tiny_config(colours, keys | {"runtime.devices": 3, "runtime.micro_batch": 2})
    )
    before, after, metrics = first_update(experiment)

    def loss(variables, images, targets):
        outputs = experiment.model.module.apply(variables, images, train=False)
        return experiment.task.loss(outputs, targets)["loss"]

    expected, value = descended(experiment, before, loss)
    assert_close((after, metrics["loss"].compute()), (expected, value), 1e-4)
    short = experiment.step(experiment.step.initial_state(), next(experiment.batches(range(3, 4))))[
        1
    ]
    assert (metrics["seen"].compute(), short["seen"].compute()) == (8, 7)


@pytest.mark.parametrize("whole_batch", [False, True])
@pytest.mark.slow
def test_any_task_can_learn_from_the_moving_average(whole_batch, colours, tmp_path):
    file = own(
        tmp_path,
        f"""
class MeanTeacher(Classification):
    whole_batch = {whole_batch}
    def forward(self, model, batch):
        return model(batch["images"], train=True) - batch["average"](batch["images"], train=False)
    def loss(self, outputs, targets):
        return {{"loss": (outputs**2).sum(-1)}}
""",
    )
    keys = SGD | {"task": f"{file}:MeanTeacher", "train.ema_decay": 0.9, "runtime.devices": 2}
    experiment = prepare(tiny_config(colours, keys))
    state, (batch,) = experiment.step.initial_state(), experiment.batches(range(1))
    bias, gap = "params/head/bias", np.float32([1, 2, 0])
    before = np.array(state.params[bias])
    after, metrics = experiment.step(state.replace(ema=state.ema | {bias: before + gap}), batch)
    assert metrics["loss"].compute() == pytest.approx(5, rel=1e-4)
    assert_close(after.params[bias], before + 0.1 * 2 * gap, 1e-4)


@pytest.mark.slow
def test_sown_losses_are_added_and_logged_with_an_own_block_and_optimiser(colours, tmp_path):
    file = own(
        tmp_path,
        """
class Sparse(Mlp):
    penalty: float = 0.0
    def activate(self, x):
        self.sow("losses", "sparsity", self.penalty * jnp.abs(x).mean(axis=(1, 2)))
        return super().activate(x)
class Block(EncoderBlock):
    pass
def descent(learning_rate):
    return optax.sgd(learning_rate)
""",
    )
    keys = SGD | {"model.mlp": f"{file}:Sparse", "model.penalty": 3, "model.block": f"{file}:Block"}
    keys |= {"optimizer.name": f"{file}:descent", "runtime.devices": 4, "model.depth": 2}
    experiment = prepare(tiny_config(colours, keys))
    before, after, metrics = first_update(experiment)

    def loss(variables, images, targets):
        logits, sown = experiment.model.module.apply(
            variables, images, train=False, mutable="losses"
        )
        extra = sum(jax.tree.leaves(sown)).mean()
        return -(targets * jax.nn.log_softmax(logits)).sum(-1).mean() + extra

    expected, value = descended(experiment, before, loss)
    assert_close((after, metrics["loss"].compute()), (expected, value), 1e-4)
    assert 1 < metrics["sparsity_loss"].compute() < value


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("model.mlp", "class X(Mlp:", r"mine.py, line 5:\n    class X\(Mlp:\nSyntaxError"),
        ("model.mlp", "import nothing", r"line 5:\n    import nothing\nModuleNotFoundError"),
        ("model.mlp", "class Y(Mlp): pass", "no class or function X. The file has Y"),
        ("model.mlp", "class X: pass", "must be a subclass of flax.linen.Module"),
        ("model.mlp", "class X(nn.Module):\n  size: int = 1", "is built as Mlp is"),
        ("model.mlp", "class X(Mlp):\n  def activate(self, x): return x @ x", r"line 6:\n.*x @ x"),
        ("model.mlp", "class X(Mlp):\n  def __call__(self, x): pass", "needs __call__"),
        ("model.mlp", "class X(Mlp):\n  depth: int = 1", "the ViT's model.depth. Rename"),
        (
            "model.attention",
            "class X(Attention):\n  def __call__(self, x, *_, train): return x[:, :1]",
            r"the shape of its input, \(2, 5, 16\). It gave \(2, 1, 16\)",
        ),
        ("model.name", "class X(nn.Module):\n  num_classes: int", "model.depth is not a field"),
        ("optimizer.name", "def X(rate): pass", "must take learning_rate"),
        ("optimizer.name", "def X(learning_rate): pass", "must return an optax transformation"),
        ("optimizer.name", "X = optax.polyak_sgd", "must take learning_rate"),
        ("optimizer.name", "X = optax.lbfgs", "must need only gradients"),
        ("task", "class X(Task): pass", "must define loss, study, targets"),
        ("task", "class X(Classification):\n  def loss(self, x): pass", r"needs loss\(self, out"),
        (
            "task",
            "class X(Classification):\n  def loss(self, x, t): return {'loss': x.mean()}",
            "a value for each, and not their mean",
        ),
    ],
)
def test_a_broken_part_is_refused_before_anything_is_written(
    cli, colours, tmp_path, key, text, message
):
    status, _, err = cli(*tiny_flags(colours, tmp_path / "run", {key: f"{own(tmp_path, text)}:X"}))
    assert (status, (tmp_path / "run").exists()) == (2, False)
    assert re.search(message, err), err


def test_fields_of_every_simple_kind_become_keys(tmp_path):
    file = own(
        tmp_path,
        """
class X(nn.Module):
    num_classes: int
    hidden: int
    rate: float = 1
    dropout: float = 0.5
    sizes: tuple[float, ...] = (1.5,)
    limit: int | None = None
""",
    )
    keys = {"model.name": f"{file}:X", "model.rate": "0.5", "model.sizes": "1,2.5"}
    with pytest.raises(InputError, match=r"model\.hidden has no default"):
        vit_jax.load_config("mini_vit", keys)
    config = vit_jax.load_config("mini_vit", keys | {"model.hidden": "3", "model.limit": "7"})
    assert vit_jax.config.resolve(config, {"model.sizes": "2"}).model.sizes == (2,)
    fields = {"hidden": 3, "rate": 0.5, "dropout": 0.5, "sizes": (1, 2.5), "limit": 7}
    assert config.model.to_dict() == {"name": f"{file}:X"} | fields
    config.model.dropout = 0.0
    assert flatten(vit_jax.config.resolve(config))["model.dropout"] == 0


def test_what_a_task_keeps_comes_back_as_it_was():
    kept = {"by_number": {1: ("a", [2.5]), (0, 1): None}, "array": np.int8([[1, 2]])}
    stored = json.loads(json.dumps(attributes_of(Classification(**kept))))
    metadata = Metadata("classification", {}, {}, [], task_attributes=stored)
    assert repr(vars(stored_task(metadata, (), "it"))) == repr(kept | {"names": []})
