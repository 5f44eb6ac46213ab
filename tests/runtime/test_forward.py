import json
import math
from unittest import mock

import jax
import numpy as np
import pytest

from vit_jax.models import ViT
from vit_jax.runtime.forward import Forward
from vit_jax.runtime.placement import Placement, Runtime


@pytest.mark.parametrize(("devices", "micro_batch"), [(1, 1), (1, 32), (1, 128), (4, 2), (3, 5)])
def test_each_of_103_examples_comes_out_once_and_in_order(devices, micro_batch):
    runtime = Runtime(devices=devices, micro_batch=micro_batch)
    forward = Forward(lambda gain, x: gain * x, Placement.choose(runtime, 8, 1))
    outputs = forward(np.int32(2), lambda rows: rows.astype(np.int32), 103)
    np.testing.assert_array_equal(outputs, 2 * np.arange(103))


@pytest.mark.parametrize(("side", "expected"), [(518, 7), (224, 64)])
def test_an_accelerators_batch_is_sized_from_the_model(side, expected):
    vit, pixels = ViT(0, 14, 768, 1, 12), np.zeros((1, side, side, 3), "f")
    variables = jax.eval_shape(lambda x: vit.init(jax.random.key(0), x, train=False), pixels)
    placement = Placement.choose(Runtime(devices=1, fast_layers=False), 0, 1)
    forward = Forward(lambda weights, x: vit.apply(weights, x, train=False), placement)
    # At 518 px an image has 12 x 1,370 x 1,370 scores, and three such arrays must fit in 2 GiB.
    assert forward.batch_size(variables, pixels.__getitem__) == expected


def test_the_users_batch_size_holds_and_is_named_when_memory_runs_out(cli, trained, colours):
    sizes, real = [], Placement.put_batch

    def put(placement, batch):
        sizes.append(len(batch))
        return real(placement, batch)

    with mock.patch.object(Placement, "put_batch", put):
        status, out, _ = cli("evaluate", trained, "--batch-size=4", "--json")
    assert (status, sizes, json.loads(out)["accuracy"]) == (0, [4] * 3, 1)
    full = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    with mock.patch.object(Placement, "put_batch", side_effect=full):
        status, _, err = cli("predict", trained, colours / "test")
    assert (status, "lower --batch-size" in err) == (1, True)


@pytest.mark.parametrize("count", [1, 7, 10, 17, 19])
def test_a_batch_size_that_is_no_multiple_of_the_micro_batch_loses_no_example(count):
    placement = Placement.choose(Runtime(devices=1, micro_batch=8, batch_size=10), 8, 1)
    forward = Forward(lambda gain, x: gain * x, placement)
    outputs = forward(np.int32(2), lambda rows: rows.astype(np.int32), count)
    np.testing.assert_array_equal(outputs, 2 * np.arange(count))


def test_every_count_that_fills_a_micro_batch_runs_one_program_and_no_idle_micro_batch():
    traces = []
    passes = []

    def double(gain, x):
        traces.append(x.shape)
        jax.debug.callback(lambda: passes.append(1))
        return gain * x

    forward = Forward(double, Placement.choose(Runtime(devices=1, micro_batch=4), 8, 1))
    for count in (4, 5, 13, 32, 33, 70):
        passes.clear()
        outputs = forward(np.int32(2), lambda rows: rows.astype(np.int32), count)
        jax.effects_barrier()
        np.testing.assert_array_equal(outputs, 2 * np.arange(count))
        assert len(passes) == math.ceil(count / 4)
    assert traces == [(4,)]
    assert forward._run._cache_size() == 1
