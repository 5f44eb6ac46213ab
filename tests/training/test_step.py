"""With SGD, which unlike Adam shows a gradient that is too large, every layout gives one result."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from tests.support import assert_close, assert_equal, tiny_config
from vit_jax import experiment
from vit_jax.training.progress import Progress
from vit_jax.training.recorder import Recorder
from vit_jax.training.step import train_step

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "train.batch_size": 16}
MIXED = {"augment.mixup_alpha": 0.8}
HYBRID = {"stem.channels": 4, "model.patch_size": 2, "train.accumulate": 2}


def prepare(colours, overrides):
    return experiment.prepare(tiny_config(colours, SGD | overrides))


def after_two_steps(trainer):
    state = trainer.start()
    for batch in trainer.batches(range(2)):
        state, metrics = trainer.step(state, batch)
    return state, float(metrics["loss"].compute())


@pytest.fixture(scope="module")
def on_one_device(colours):
    trainer = prepare(colours, {"runtime.fast_layers": False})
    return jax.device_get(after_two_steps(trainer))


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
    state, loss = after_two_steps(prepare(colours, layout))
    assert_close(state.params, on_one_device[0].params)
    assert loss == pytest.approx(on_one_device[1], rel=1e-5)
    kernel = state.params["params/block_0/mlp/expand/kernel"]
    sharded = "runtime.shard_parameters" in layout
    assert kernel.addressable_shards[0].data.shape == ((16, 16) if sharded else (16, 64))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_sharded_state_restores_on_other_devices(colours, tmp_path, devices):
    sharded = {"runtime.shard_parameters": True}
    state = prepare(colours, sharded | {"runtime.devices": 4}).start()
    Recorder(tmp_path, lambda weights: {}).save(state, Progress(step=1))
    assert not list(tmp_path.rglob("_sharding"))  # Orbax's record of the devices.
    other = prepare(colours, sharded | {"runtime.devices": devices})
    restored = other.start(Recorder(tmp_path, lambda weights: {}).restore(other.shapes)[0])
    assert len(restored.params["params/head/kernel"].devices()) == devices
    assert_equal(jax.device_get(restored), jax.device_get(state))


def run_key(trainer):
    return jax.random.split(jax.random.key(trainer.seed))[1]


def test_pmap_gives_the_same_parameters(colours, on_one_device):
    trainer = prepare(colours, {"runtime.devices": 4})
    step = functools.partial(
        train_step, task=trainer.task, optimizer=trainer.optimizer, axis_name="devices"
    )
    step = jax.pmap(step, "devices", in_axes=(0, 0, None, None))
    state = jax.tree.map(lambda x: np.stack([x] * 4), jax.device_get(trainer.start()))
    for batch in trainer.batches(range(2)):
        shares = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), jax.device_get(batch))
        state, _ = step(state, shares, None, run_key(trainer))
    last = jax.tree.map(lambda x: x[3], jax.device_get(state.params))
    assert_close(last, on_one_device[0].params)


def test_the_update_is_the_mean_gradient_of_the_real_examples(colours):
    off = {"augment.crop_padding": 0, "augment.flip": "none", "optimizer.weight_decay": 0}
    trainer = prepare(colours, off | {"optimizer.warmup_epochs": 0, "runtime.devices": 4})
    task, state = trainer.task, trainer.start()
    before = jax.device_get(jax.tree.map(np.array, state.variables()))
    examples = task.read(task.rows(0), 0)

    def loss(variables):
        images = task.preprocessing.normalize(examples["pixels"])
        logits = task.module.apply(variables, images, train=False)
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples["labels"]).mean()

    grads = jax.device_get(jax.jit(jax.grad(loss))(before))
    state, _ = trainer.step(state, next(trainer.batches(range(1))))
    assert_close(state.variables(), jax.tree.map(lambda x, g: x - 0.1 * g, before, grads))


def test_batch_norm_mixing_and_muon_do_not_depend_on_the_devices(colours):
    options = HYBRID | MIXED | {"optimizer.name": "muon", "optimizer.learning_rate": 1e-9}
    options["runtime.fast_layers"] = False  # They take long to compile, and have their own tests.
    one, four = (
        after_two_steps(prepare(colours, options | {"runtime.devices": n})) for n in (1, 4)
    )
    assert one[0].batch_stats
    assert_close(four[0].weights(), jax.device_get(one[0].weights()), 1e-3)


def test_batch_norm_counts_no_padding_and_is_shared_under_pmap(colours):
    options = HYBRID | {"train.accumulate": 1, "runtime.fast_layers": False}
    trainer = prepare(colours, options | {"runtime.devices": 4})  # 15 pictures in 16 places.
    job, state = trainer.job, jax.device_get(trainer.start())
    batch = jax.device_get(next(trainer.batches(range(1))))
    batch["real"] = np.arange(16) < 10  # The last device has only padding.

    @jax.jit
    def by_flax(batch):
        key = jax.random.split(jax.random.fold_in(run_key(trainer), 0))[0]
        images = job.preprocessing.normalize(job.augment(key, batch)["pixels"][:10])
        return job.module.apply(state.variables(), images, train=True, mutable="batch_stats")[1]

    step = functools.partial(train_step, task=job, optimizer=trainer.optimizer, axis_name="d")
    shares = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    after, _ = jax.pmap(step, "d", in_axes=(None, 0, None, None))(
        state, shares, None, run_key(trainer)
    )
    for device in (0, 3):
        found = {name: np.array(x)[device] for name, x in after.batch_stats.items()}
        assert_close(found, flatten_dict(by_flax(batch), sep="/"))


def test_each_device_and_pass_draws_its_own_dropout(colours):
    trainer = prepare(colours, {"runtime.devices": 2, "train.accumulate": 2})
    keys, real = [], trainer.task.loss

    def loss(variables, inputs, batch, key):
        jax.debug.callback(lambda data: keys.append(tuple(data.tolist())), jax.random.key_data(key))
        return real(variables, inputs, batch, key)

    trainer.task.loss = loss
    after_two_steps(trainer)
    jax.effects_barrier()
    assert len(keys) == len(set(keys)) == 8


def test_bfloat16_keeps_float32_weights_and_nearly_the_loss(colours, on_one_device):
    state, loss = after_two_steps(prepare(colours, {"train.precision": "bfloat16"}))
    assert {x.dtype.name for x in state.params.values()} == {"float32"}
    assert loss == pytest.approx(on_one_device[1], rel=0.05)
    assert loss != pytest.approx(on_one_device[1], rel=1e-5)


def test_a_slow_ema_soon_forgets_the_first_weights(colours):
    trainer = prepare(colours, {"train.ema_decay": 0.9999, "optimizer.learning_rate": 1e-30})
    state, batch = trainer.start(), next(trainer.batches(range(1)))
    state = state.replace(ema={name: x + 1 for name, x in state.ema.items()})
    for _ in range(200):
        state, _ = jax.block_until_ready(trainer.step(state, batch))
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


def test_a_layers_own_statistics_are_those_of_the_whole_batch_on_every_device(colours):
    one, four = (
        after_two_steps(experiment.prepare(tiny_config(colours, SGD | keys), Centred()))[0]
        for keys in ({}, {"runtime.devices": 4})
    )
    for device in range(4):
        copy = {name: x.addressable_shards[device].data for name, x in four.weights().items()}
        assert_close(jax.device_get(copy), jax.device_get(one.weights()))
