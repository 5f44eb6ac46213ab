import numpy as np
import pytest

from vit_jax.config import resolve
from vit_jax.parallel.forward import Forward
from vit_jax.parallel.placement import Placement


@pytest.mark.parametrize(("devices", "micro_batch"), [(1, 1), (1, 32), (1, 128), (4, 2), (3, 5)])
def test_each_of_103_examples_comes_out_once_and_in_order(devices, micro_batch):
    runtime = resolve({}, {"runtime.devices": devices, "runtime.micro_batch": micro_batch}).runtime
    forward = Forward(lambda gain, x: gain * x, Placement.choose(runtime, 8, 1))
    outputs = forward(np.int32(2), lambda rows: rows.astype(np.int32), 103)
    np.testing.assert_array_equal(outputs, 2 * np.arange(103))
