"""The rest of a method from the user's own file: schedule, augmentation, optimiser, state, logs."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import vit_jax
from tests.support import (
    MAIN,
    ROOT,
    assert_close,
    assert_equal,
    ctrl_c_at,
    last_state,
    logged,
    random_variables,
    tiny_config,
    tiny_flags,
)
from tests.test_own_parts import SGD, own
from vit_jax.config import resolve
from vit_jax.messages import InputError
from vit_jax.tasks import Classification
from vit_jax.training.build import prepare
from vit_jax.training.optimizer import schedule
from vit_jax.training.step import TrainState, train_step

SAM = ROOT / "examples" / "sam.py"
LAYOUT = {"runtime.devices": 4, "runtime.micro_batch": 2}  # Neither divides the batches of 10.


def test_a_schedule_follows_the_warm_up_and_has_keys(tmp_path):
    file = own(tmp_path, "def drop(step, steps, to=0.1): return jnp.where(step < steps / 2, 1, to)")
    keys = {"optimizer.schedule": f"{file}:drop", "optimizer.to": "0.25", "train.epochs": 5}
    fraction = schedule(vit_jax.load_config("mini_vit", keys), 3)
    assert [float(fraction(n)) for n in range(15)] == [0.25, 0.5, 0.75] + [1] * 6 + [0.25] * 6


def test_an_optimisers_arguments_are_keys_that_go_when_it_does():
    config = vit_jax.load_config("mini_vit", {"optimizer.name": "optax:adam", "optimizer.eps": "1"})
    assert config.optimizer.eps == 1
    assert "eps" not in resolve(config, {"optimizer.name": "sgd"}).optimizer
    usual = vit_jax.load_config("mini_vit", {"optimizer.name": "optax:adam"})
    assert resolve(usual, {"optimizer.name": "optax:yogi"}).optimizer.eps == 1e-3


def test_an_augmentation_changes_each_training_image(colours, tmp_path):
    file = own(
        tmp_path,
        "def dim(key, image, most=0.5): return image * (1 - most * jax.random.uniform(key))\n"
        "def halve(key, image): return image[::2]",
    )
    run = prepare(
        tiny_config(colours, SGD | {"augment.function": f"{file}:dim", "augment.most": 0.1})
    )
    batch = run.loader.sample(np.arange(6))
    ratios = jax.jit(run.augment)(jax.random.key(0), batch)["pixels"] / batch["pixels"]
    assert_close(ratios.min((1, 2, 3)), ratios.max((1, 2, 3)))
    assert len(set(np.round(ratios[:, 0, 0, 0].tolist(), 5))) == 6
    assert 0.9 <= ratios.min() < ratios.max() <= 1
    with pytest.raises(InputError, match="must return an image of the shape"):
        prepare(tiny_config(colours, {"augment.function": f"{file}:halve"}))


@pytest.fixture(scope="module")
def problem():
    """A linear model, its batch, a step by any optimiser, and its gradient by plain JAX."""
    model, task = vit_jax.models.ViT(2, 4, 4, 0, 1, pool="mean"), Classification(names=["a", "b"])
    images = jax.random.normal(jax.random.key(0), (4, 4, 4, 3))
    batch = {"images": images, "targets": task.targets(list("abba"))}
    variables = random_variables(model, images, train=False)

    def steps(optimizer, count):
        state, parts = TrainState.create(variables, optimizer), {"model": model, "task": task}
        step = jax.jit(
            lambda x: train_step(x, batch, jax.random.key(0), optimizer=optimizer, **parts)
        )
        for _ in range(count):
            state, metrics = step(state)
        return state, metrics

    def loss(variables):
        logits = model.apply(variables, images, train=True)
        return optax.softmax_cross_entropy(logits, batch["targets"]).mean()

    return variables, steps, jax.jit(jax.grad(loss))


def test_sam_descends_by_the_gradient_at_the_top_of_its_climb(problem):
    variables, steps, gradient = problem
    climb = optax.chain(optax.contrib.normalize(), optax.sgd(0.3))
    state, metrics = steps(optax.contrib.sam(optax.sgd(0.1), climb, opaque_mode=True), 1)
    first = gradient(variables)
    second = gradient(optax.tree.add_scale(variables, 0.3 / optax.tree.norm(first), first))
    assert_close(state.variables(), optax.tree.add_scale(variables, -0.1, second))
    assert_close(metrics["grad_norm"].compute(), optax.tree.norm(first))
    assert_close(metrics["update_norm"].compute(), 0.1 * optax.tree.norm(second))

    alternating, _ = steps(optax.contrib.sam(optax.sgd(0.1), climb), 1)
    assert_close(alternating.variables(), variables)  # The climb's weights are never the model.


def test_a_schedule_free_model_is_the_mean_of_its_iterates(problem):
    z, steps, gradient = problem
    x, iterates = z, []
    for _ in range(3):  # Equations 3 to 5 of Defazio et al. 2024, arXiv:2405.15682.
        y = jax.tree.map(lambda x, z: 0.9 * x + 0.1 * z, x, z)
        iterates.append(z := optax.tree.add_scale(z, -0.5, gradient(y)))
        x = jax.tree.map(lambda *each: np.mean(each, axis=0), *iterates)
    assert_close(steps(optax.contrib.schedule_free_sgd(0.5), 3)[0].variables(), x, 1e-4)


def test_a_budget_of_compute_sets_the_length(colours):
    def steps(keys):
        return prepare(resolve(tiny_config(colours), {"train.tflop": 1e-4} | keys)).total_steps

    plain = steps({})
    assert steps({"optimizer.name": f"{SAM}:sam"}) == plain // 2
    with pytest.raises(InputError, match="less than one step"):
        steps({"train.tflop": 1e-9})
    config = vit_jax.load_config("mini_vit", {"train.tflop": 1})
    assert resolve(config, {"train.epochs": 3}).train.tflop == 0
    with pytest.raises(InputError, match="set the same thing"):
        resolve(config, {"train.steps": 3, "train.tflop": 2})


@pytest.mark.slow
def test_a_run_spends_its_budget_and_can_be_extended(colours, tmp_path):
    keys = {"model.positions": "sincos", "init.positions": "random", "train.image_sizes": "4,8"}
    for tflop, extend in ((2e-5, False), (3e-5, True)):
        config = resolve(tiny_config(colours, keys), {"train.tflop": tflop})
        results = vit_jax.train(config, tmp_path, extend=extend)
        assert tflop * (1 - 1.5 / results["step"]) < results["tflop"] <= tflop
    assert results["extended_from_tflop"] == 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", [f"{SAM}:sam", "optax:schedule_free_adamw"])
def test_such_optimisers_resume_and_agree_across_devices(colours, tmp_path, name):
    keys = {"optimizer.name": name, "optimizer.clip_norm": 1.0, "train.epochs": 2}
    whole = vit_jax.train(tiny_config(colours, keys), tmp_path / "whole")
    with ctrl_c_at(3):
        vit_jax.train(tiny_config(colours, keys | LAYOUT), tmp_path / "split")
    split = vit_jax.train(tiny_config(colours, keys | LAYOUT), tmp_path / "split")
    assert split["test_loss"] == pytest.approx(whole["test_loss"], rel=2e-3)
    loaded = vit_jax.load(tmp_path / "whole").evaluate()
    assert loaded["loss"] == pytest.approx(whole["test_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_tasks_state_sees_the_whole_batch_and_the_step(colours, tmp_path):
    file = own(
        tmp_path,
        """
class Counting(Classification):
    def initial_state(self): return {"classes": jnp.zeros(3), "steps": 0.0}
    def next_state(self, state, means): return {n: state[n] + means[n] for n in state}
    def forward(self, model, batch):
        logits = model(batch["images"], train=True)
        return logits, jnp.full(len(logits), batch["step"] + batch["progress"])
    def loss(self, outputs, targets):
        return super().loss(outputs[0], targets) | {"classes": targets, "steps": outputs[1]}
""",
    )
    config = tiny_config(colours, LAYOUT | {"task": f"{file}:Counting", "train.epochs": 2})
    with ctrl_c_at(4):
        vit_jax.train(config, tmp_path / "run")
    assert "train_classes" not in vit_jax.train(config, tmp_path / "run")
    state = last_state(tmp_path / "run")
    assert_close(state["task_state/classes"], np.full(3, 2.0))  # A third of each of 6 batches.
    assert_close(state["task_state/steps"], 15 + 15 / 6)


@pytest.mark.slow
def test_a_helpers_batch_norm_sees_the_whole_batch_and_stays_out_of_the_model(colours, tmp_path):
    file = own(
        tmp_path,
        """
class Norm(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, momentum=0.0, name="norm")(x)
        return nn.Dropout(0.5, deterministic=False)(x)
class Normed(Classification):
    def helper(self, model, size): return Norm()
    def forward(self, model, batch):
        return model(batch["images"], train=True) + batch["helper"](batch["targets"])
""",
    )
    keys = {"task": f"{file}:Normed", "train.epochs": 1, "train.batch_size": 30}
    vit_jax.train(tiny_config(colours, LAYOUT | keys), tmp_path / "run")
    state = last_state(tmp_path / "run")  # A third of the one-hot targets are 1 in each column.
    assert_close(state["batch_stats/batch_stats/training_only/norm/mean"], np.full(3, 1 / 3))
    assert_close(state["batch_stats/batch_stats/training_only/norm/var"], np.full(3, 2 / 9))
    weights = vit_jax.load(tmp_path / "run", code=file).weights
    assert not [name for name in weights if "training_only" in name]


@pytest.mark.slow
def test_a_layer_logs_without_changing_the_loss_and_steps_are_kept(cli, colours, trained, tmp_path):
    file = own(
        tmp_path,
        """
class Loud(Mlp):
    def activate(self, x):
        self.sow("logs", "constant", jnp.full(x.shape, 7.0))
        self.sow("logs", "size", jnp.square(x).mean())
        return super().activate(x)
""",
    )
    keys = {"model.mlp": f"{file}:Loud", "train.keep_every": 6}
    vit_jax.train(tiny_config(colours, keys), run := tmp_path / "run")
    lines = logged(run)
    assert_close([x["train_loss"] for x in lines], [x["train_loss"] for x in logged(trained)], 1e-3)
    assert all(x["train_constant"] == 7 and x["train_size"] > 0 for x in lines)
    assert all(x["train_grad_norm"] > 0 and x["train_update_norm"] > 0 for x in lines)

    assert sorted(x.name for x in (run / "kept").iterdir()) == ["12", "6"]
    (at_6,) = (line for line in lines if line["step"] == 6)
    scores = json.loads(cli("evaluate", run / "kept/6", "--json", f"--code={file}")[1])
    assert scores["loss"] == pytest.approx(at_6["test_loss"], rel=1e-4)
    assert_equal(*(vit_jax.load(x, code=file).weights for x in (run, run / "kept/12")))


@pytest.mark.slow
def test_a_real_tracker_gets_every_line_and_the_config(colours, tmp_path):
    pytest.importorskip("trackio")
    env = os.environ | {"TRACKIO_DIR": str(tmp_path / "trackio"), "HF_HUB_OFFLINE": "1"}
    keys = {"runtime.writer": f"{ROOT}/examples/tracker.py:Trackio"}
    flags = tiny_flags(colours, run := tmp_path / "run", keys)
    output = subprocess.run([*MAIN, *flags], env=env, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(output)["step"] == 12
    read = (
        "import json, sys; from trackio.sqlite_storage import SQLiteStorage as S; "
        "run = 'annotated-vit', sys.argv[1]; "
        "print(json.dumps([S.get_logs(*run), S.get_run_config(*run)]))"
    )
    lines, config = json.loads(subprocess.check_output([sys.executable, "-c", read, run], env=env))
    assert [(x["step"], x["train_loss"]) for x in lines] == [
        (x["step"], x["train_loss"]) for x in logged(run)
    ]
    assert config["model.width"] == 16
