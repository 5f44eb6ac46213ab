import os
import socket
import subprocess

import pytest

import vit_jax
from tests.support import MAIN, assert_close, ctrl_c_at, last_state, logged, tiny_config, tiny_flags

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1}


@pytest.mark.slow
def test_two_processes_match_one_and_only_the_first_writes(colours, tmp_path):
    expected = vit_jax.train(tiny_config(colours, SGD), tmp_path / "alone")
    # The pair resumes a run, from a workdir that only the first of them can see.
    with ctrl_c_at(2):
        vit_jax.train(tiny_config(colours, SGD), tmp_path / "host_0")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = SGD | {"runtime.coordinator": address, "runtime.num_processes": 2}
    cluster |= {"runtime.devices": 2}
    processes = [
        subprocess.Popen(
            MAIN + tiny_flags(colours, tmp_path / f"host_{n}", cluster | {"runtime.process_id": n}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for n in range(2)
    ]
    try:
        (out, err), (other_out, other_err) = (p.communicate(timeout=200) for p in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], err + other_err
    assert "4 x CPU on 2 hosts" in err
    assert "test_accuracy" in out
    assert "test_accuracy" not in other_out
    assert not (tmp_path / "host_1").exists()

    assert_close(last_state(tmp_path / "host_0"), last_state(tmp_path / "alone"), 1e-4)
    assert_close(logged(tmp_path / "host_0"), logged(tmp_path / "alone"), 1e-4)
    scores = vit_jax.load(tmp_path / "host_0").evaluate()
    assert_close(scores["loss"], expected["test_loss"], 1e-4)
    # The checkpoint of four devices on two hosts goes on with one device.
    (tmp_path / "host_0/checkpoints/12").rename(tmp_path / "last")
    vit_jax.train(tiny_config(colours, SGD), tmp_path / "host_0")
    assert_close(last_state(tmp_path / "host_0"), last_state(tmp_path / "alone"), 1e-4)
