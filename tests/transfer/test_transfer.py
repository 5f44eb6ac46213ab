import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import vit_jax
from tests.support import TINY, assert_equal, loss_of, write_colours
from vit_jax.inference.image_runner import ImageRunner
from vit_jax.inference.loader import LoadOptions
from vit_jax.messages import InputError
from vit_jax.training.build import prepare

RUNTIME = {key: value for key, value in TINY.items() if key.startswith("runtime")}


def config(name, source, start, overrides=None):
    values = {"data.source": source, "init_from": start}
    if name in ("finetune", "lora"):
        values |= {"train.batch_size": 10, "train.epochs": 3, "optimizer.learning_rate": 0.01}
        values |= {"augment.crop_padding": 1, "transfer.from_probe": False}
    if name == "finetune":
        values |= {"transfer.lora_rank": 0}
    return vit_jax.load_config(name, RUNTIME | values | (overrides or {}))


def body(weights):
    return {name: array for name, array in weights.items() if "/head/" not in name}


def test_a_probe_trains_only_the_head_and_computes_features_once(workdir, trained, tmp_path):
    data = write_colours(tmp_path / "data", 10, classes=["blue", "red"])
    results = vit_jax.train(config("linear_probe", data, workdir), tmp_path / "a")
    with mock.patch.object(ImageRunner, "run", side_effect=AssertionError):
        vit_jax.train(config("linear_probe", data, workdir, {"seed": 1}), tmp_path / "b")
    shutil.rmtree(workdir)
    model = vit_jax.load(tmp_path / "a")
    assert_equal(body(model.weights), body(vit_jax.load(trained).weights))
    assert model.class_names == ["blue", "red"]
    assert results["val_accuracy"] == 1
    assert model.evaluate()["loss"] == pytest.approx(results["val_loss"], rel=1e-3)

    write_colours(data / "red/more", 40, seed=1, classes=["red"])  # Some of these are held out.
    with pytest.raises(InputError, match="has changed since training"):
        model.evaluate()


@pytest.mark.slow
def test_finetuning_at_another_shape_leaves_frozen_blocks_alone(trained, colours, tmp_path, capsys):
    options = {"data.image_size": "8x12", "transfer.freeze_blocks": 1, "transfer.new_head": True}
    results = vit_jax.train(config("finetune", colours, trained, options), tmp_path)
    assert "positional encoding from 2x2 to 2x3" in capsys.readouterr().err
    assert results["test_accuracy"] == 1
    before, after = vit_jax.load(trained).weights, vit_jax.load(tmp_path).weights
    changed = {
        name.split("/")[1] for name in before if not np.array_equal(before[name], after[name])
    }
    assert changed == {"positions", "norm", "head"}
    reloaded = vit_jax.load(tmp_path).evaluate()
    assert reloaded["loss"] == pytest.approx(results["test_loss"], rel=1e-4)


def test_finetuning_runs_in_training_mode(trained, colours):
    run = prepare(config("finetune", colours, trained, {"model.dropout": 0.5}))
    state, batch = run.step.initial_state(), run.loader.sample(np.arange(4))
    batch["images"] = run.data.preprocessing.normalize(batch["pixels"])

    @jax.jit
    def both(key):
        logits = run.model.module.apply(state.variables(), batch["images"], train=False, rngs=key)
        return loss_of(run.model.module, run.task, state, batch, key).total, logits

    one, other = (jax.device_get(both(jax.random.key(seed))) for seed in (0, 1))
    assert one[0] != other[0]
    assert_equal(one[1], other[1])


def test_a_head_for_the_same_classes_is_kept_and_rates_fall_by_layer(trained, colours):
    model = prepare(config("finetune", colours, trained, {"transfer.layer_decay": 0.5})).model
    assert_equal(model.init_inputs, vit_jax.load(trained).weights)
    names = ("head/kernel", "block_0/mlp/expand/kernel", "patches/kernel")
    assert [model.learning_rate_scales[f"params/{name}"] for name in names] == [1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("finetune", {"model.width": 64}, "With model.width=64, the model has no place"),
        ("finetune", {"data.image_size": 10}, "must be a multiple of 4"),
        ("finetune", {"transfer.freeze_blocks": 2}, "has 1 blocks"),
        ("linear_probe", {"augment.flip": "random"}, "features once"),
    ],
)
def test_nonsense_is_refused(trained, colours, name, overrides, message):
    with pytest.raises(InputError, match=message):
        prepare(config(name, colours, trained, overrides))


@pytest.mark.slow
def test_layer_decay_and_freezing_follow_the_blocks_of_any_model(colours, tmp_path):
    (file := tmp_path / "mine.py").write_text("""
import flax.linen as nn
class Net(nn.Module):
    num_classes: int
    @nn.compact
    def __call__(self, x, *, train):
        for name in ("stem", "block_1", "block_2", "block_10", "last"):
            x = nn.Dense(4, name=name)(x)
        return nn.Dense(self.num_classes, name="head")(x.mean(axis=(1, 2)))
""")
    keys = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    keys |= {"model.name": f"{file}:Net", "data.source": colours, "train.epochs": 1}
    vit_jax.train(vit_jax.load_config("mini_vit", keys), start := tmp_path / "start")
    options = {"transfer.layer_decay": 0.5, "transfer.freeze_blocks": 1}
    run = prepare(config("finetune", colours, start, options), None, LoadOptions((file,)))
    scales = {
        name.split("/")[1]: run.model.learning_rate_scales[name]
        for name in run.step.shapes.weights()
    }
    assert scales == {
        "stem": 0,
        "block_1": 0,
        "block_2": 0.25,
        "block_10": 0.5,
        "last": 1,
        "head": 1,
    }
