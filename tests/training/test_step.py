"""With SGD, which unlike Adam shows a gradient that is too large, every layout gives one result."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import vit_jax
from tests.support import (
    assert_close,
    assert_equal,
    ctrl_c_at,
    last_state,
    random_variables,
    tiny_config,
)
from vit_jax.tasks import Classification
from vit_jax.training.build import prepare
from vit_jax.training.step import TrainState, train_step

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "train.batch_size": 16}
MIXED = {"augment.mixup_alpha": 0.8}
HYBRID = {"stem.channels": 4, "model.patch_size": 2, "train.accumulate": 2}


def with_sgd(colours, overrides):
    return prepare(tiny_config(colours, SGD | overrides))


def after_two_steps(experiment):
    state = experiment.step.initial_state()
    for batch in experiment.batches(range(2)):
        state, metrics = experiment.step(state, batch)
    return state, float(metrics["loss"].compute())


@pytest.fixture(scope="module")
def on_one_device(colours):
    experiment = with_sgd(colours, {"runtime.fast_layers": False})
    return jax.device_get(after_two_steps(experiment))


@pytest.mark.parametrize(
    "layout",
    [
        {"runtime.devices": 4, "runtime.micro_batch": 3},  # Neither divides the batches of 15.
        {"train.accumulate": 4, "runtime.remat": True},
        {"runtime.devices": 4, "runtime.shard_parameters": True, "train.accumulate": 2},
    ],
    ids=str,
)
def test_every_layout_gives_the_same_parameters(colours, on_one_device, layout):
    state, loss = after_two_steps(with_sgd(colours, layout))
    assert_close(state.params, on_one_device[0].params)
    assert loss == pytest.approx(on_one_device[1], rel=1e-5)
    kernel = state.params["params/block_0/mlp/expand/kernel"]
    sharded = "runtime.shard_parameters" in layout
    assert kernel.addressable_shards[0].data.shape == ((16, 16) if sharded else (16, 64))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_sharded_state_restores_on_other_devices(colours, tmp_path, devices):
    sharded = SGD | {"runtime.shard_parameters": True}
    with ctrl_c_at(1):
        vit_jax.train(tiny_config(colours, sharded | {"runtime.devices": 4}), tmp_path)
    assert not list(tmp_path.rglob("_sharding"))  # Orbax's record of the devices.
    other = with_sgd(colours, sharded | {"runtime.devices": devices})
    restored = other.step.initial_state(stored := last_state(tmp_path))
    assert len(restored.params["params/head/kernel"].devices()) == devices
    assert_equal(jax.device_get(restored.named_arrays()), stored)


def run_key(experiment):
    return jax.random.split(jax.random.key(experiment.config.seed))[1]


def pmapped(experiment, state_axis):
    optimizer = experiment.step.optimizer.transformation()
    parts = {"model": experiment.model.module, "task": experiment.task, "optimizer": optimizer}
    step = functools.partial(train_step, **parts, augment=experiment.augment, axis_name="d")
    return jax.pmap(step, "d", in_axes=(state_axis, 0, None))


def test_pmap_gives_the_same_parameters(colours, on_one_device):
    experiment = with_sgd(colours, {"runtime.devices": 4})
    step = pmapped(experiment, 0)
    state = jax.tree.map(
        lambda x: np.stack([x] * 4), jax.device_get(experiment.step.initial_state())
    )
    for batch in experiment.batches(range(2)):
        parts = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), jax.device_get(batch))
        state, _ = step(state, parts, run_key(experiment))
    last = jax.tree.map(lambda x: x[3], jax.device_get(state.params))
    assert_close(last, on_one_device[0].params)


def test_the_step_needs_only_a_model_a_task_and_an_optimiser():
    model, task = vit_jax.models.ViT(2, 4, 8, 1, 2), Classification(names=["a", "b"])
    images, optimizer = np.random.default_rng(0).normal(size=(4, 8, 8, 3)), optax.sgd(0.1)
    batch = {"images": jnp.float32(images), "targets": task.targets(list("abba"))}
    variables = random_variables(model, batch["images"], train=False)

    def loss(variables):
        logits = model.apply(variables, batch["images"], train=True)
        return optax.softmax_cross_entropy(logits, batch["targets"]).mean()

    step = jax.jit(functools.partial(train_step, model=model, task=task, optimizer=optimizer))
    state, metrics = step(TrainState.create(variables, optimizer), batch, jax.random.key(0))
    value, grads = jax.jit(jax.value_and_grad(loss))(variables)
    assert_close(metrics["loss"].compute(), value)
    assert_close(state.variables(), jax.tree.map(lambda x, g: x - 0.1 * g, variables, grads))


def test_the_update_is_the_mean_gradient_of_the_real_examples(colours):
    off = {"augment.crop_padding": 0, "augment.flip": "none", "optimizer.weight_decay": 0}
    experiment = with_sgd(colours, off | {"optimizer.warmup_epochs": 0, "runtime.devices": 4})
    loader, state = experiment.loader, experiment.step.initial_state()
    before = jax.device_get(jax.tree.map(np.array, state.variables()))
    examples = loader.read(loader.sampler.rows(0))

    def loss(variables):
        images = experiment.data.preprocessing.normalize(examples["pixels"])
        logits = experiment.model.module.apply(variables, images, train=False)
        return optax.softmax_cross_entropy(logits, examples["targets"]).mean()

    grads = jax.device_get(jax.jit(jax.grad(loss))(before))
    state, _ = experiment.step(state, next(experiment.batches(range(1))))
    assert_close(state.variables(), jax.tree.map(lambda x, g: x - 0.1 * g, before, grads))


@pytest.mark.slow
def test_batch_norm_mixing_and_muon_do_not_depend_on_the_devices(colours):
    options = HYBRID | MIXED | {"optimizer.name": "muon", "optimizer.learning_rate": 1e-9}
    options["runtime.fast_layers"] = False  # They take long to compile, and have their own tests.
    one, four = (
        after_two_steps(with_sgd(colours, options | {"runtime.devices": n})) for n in (1, 4)
    )
    assert one[0].batch_stats
    assert_close(four[0].weights(), jax.device_get(one[0].weights()), 1e-3)


@pytest.mark.slow
def test_batch_norm_counts_no_padding_and_is_shared_under_pmap(colours):
    options = HYBRID | {"train.accumulate": 1, "runtime.fast_layers": False}
    experiment = with_sgd(colours, options | {"runtime.devices": 4})  # 15 images in 16 rows.
    model, state = experiment.model, jax.device_get(experiment.step.initial_state())
    batch = jax.device_get(next(experiment.batches(range(1))))
    batch["example_mask"] = np.arange(16) < 10  # The last device has only padding.

    @jax.jit
    def by_flax(batch):
        key = jax.random.split(jax.random.fold_in(run_key(experiment), 0))[0]
        images = experiment.augment(key, batch)["images"][:10]
        return model.module.apply(state.variables(), images, train=True, mutable="batch_stats")[1]

    parts = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    after, _ = pmapped(experiment, None)(state, parts, run_key(experiment))
    for device in (0, 3):
        found = {name: np.array(x)[device] for name, x in after.batch_stats.items()}
        assert_close(found, flatten_dict(by_flax(batch), sep="/"))


def test_each_device_and_micro_batch_draws_its_own_dropout(colours):
    experiment = with_sgd(colours, {"runtime.devices": 2, "train.accumulate": 2})
    keys, real = [], experiment.task.forward

    def forward(model, batch):
        key = jax.random.key_data(model.make_rng("dropout"))
        jax.debug.callback(lambda data: keys.append(tuple(data.tolist())), key)
        return real(model, batch)

    experiment.task.forward = forward
    after_two_steps(experiment)
    jax.effects_barrier()
    assert len(keys) == len(set(keys)) == 8


@pytest.mark.parametrize("kernels", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_bfloat16_keeps_float32_weights_and_nearly_the_loss(colours, on_one_device, kernels):
    keys = {"train.precision": "bfloat16", "runtime.fast_layers": kernels}
    state, loss = after_two_steps(with_sgd(colours, keys))
    assert {x.dtype.name for x in state.params.values()} == {"float32"}
    assert loss == pytest.approx(on_one_device[1], rel=0.05)
    assert loss != pytest.approx(on_one_device[1], rel=1e-5)


@pytest.mark.slow
def test_a_slow_ema_soon_forgets_the_first_weights(colours):
    experiment = with_sgd(colours, {"train.ema_decay": 0.9999, "optimizer.learning_rate": 1e-30})
    state, batch = experiment.step.initial_state(), next(experiment.batches(range(1)))
    state = state.replace(ema={name: x + 1 for name, x in state.ema.items()})
    for _ in range(200):
        state, _ = jax.block_until_ready(experiment.step(state, batch))
    assert_close(state.ema, jax.device_get(state.params), 0.001)


class Centred(nn.Module):
    @nn.compact
    def __call__(self, images, *, train):
        x = images.reshape(len(images), -1)
        mean = self.variable("batch_stats", "mean", jnp.zeros, (1, x.shape[1]))
        largest = self.variable("batch_stats", "largest", jnp.zeros, ())
        if train:
            mean.value = (mean.value + x.mean(axis=0, keepdims=True)) / 2
            largest.value = jnp.maximum(largest.value, x.sum(axis=1).max())
        return nn.Dense(3, name="head")(x - mean.value)


@pytest.mark.slow
def test_a_layers_own_statistics_are_those_of_the_whole_batch_on_every_device(colours):
    one, four = (
        after_two_steps(prepare(tiny_config(colours, SGD | keys), Centred()))[0]
        for keys in ({}, {"runtime.devices": 4})
    )
    for device in range(4):
        copy = {name: x.addressable_shards[device].data for name, x in four.weights().items()}
        assert_close(jax.device_get(copy), jax.device_get(one.weights()))
