import json
import os
import socket
import subprocess

import ml_dtypes
import numpy as np
import pytest

import vit_jax
from tests.datasets.test_shards import items_of, write_parquet
from tests.support import MAIN, assert_close, ctrl_c_at, last_state, logged, tiny_config, tiny_flags
from vit_jax.runtime import collectives
from vit_jax.workdir.checkpoints import Checkpoints

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1}


def on_two_hosts(words):
    """Runs the command that `words` gives for each host's number and keys."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {"runtime.coordinator": address, "runtime.num_processes": 2, "runtime.devices": 2}
    processes = [
        subprocess.Popen(
            MAIN + words(n, cluster | {"runtime.process_id": n}),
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
    return out, err, other_out


@pytest.mark.parametrize("shape", [(), (0,), (3,), (101, 70)], ids=str)
def test_a_broadcast_puts_no_more_than_a_chunk_on_a_device(monkeypatch, shape):
    def from_the_primary(own):
        sizes.append(own.nbytes)
        return sent.pop(0)

    def as_the_primary(own):
        sent.append(own)
        return own

    sent = []
    sizes = []
    array = np.random.default_rng(0).normal(size=shape).astype(ml_dtypes.bfloat16).T
    monkeypatch.setattr(collectives, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(collectives.multihost_utils, "broadcast_one_to_all", as_the_primary)
    collectives.broadcast(array)
    monkeypatch.setattr(collectives.multihost_utils, "broadcast_one_to_all", from_the_primary)
    np.testing.assert_array_equal(collectives.broadcast(np.zeros_like(array)), array, strict=True)
    assert max(sizes, default=0) <= 4096


@pytest.mark.slow
def test_two_processes_match_one_and_only_the_first_writes(colours, tmp_path):
    expected = vit_jax.train(tiny_config(colours, SGD), tmp_path / "alone")
    # The pair resumes a run, from a workdir that only the first of them can see.
    with ctrl_c_at(2):
        vit_jax.train(tiny_config(colours, SGD), tmp_path / "host_0")
    sharded = SGD | {"runtime.shard_parameters": True}
    out, err, other_out = on_two_hosts(
        lambda n, keys: tiny_flags(colours, tmp_path / f"host_{n}", sharded | keys)
    )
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


@pytest.mark.slow
def test_each_host_reads_its_own_rows_and_writes_its_own_shards(colours, tmp_path):
    train, test = (items_of(colours / name) for name in ("train", "test"))
    write_parquet(tmp_path / "data/train-0.parquet", train + test[:2])
    write_parquet(tmp_path / "data/test-0.parquet", test)
    keys = SGD | {"data.scan": "never", "data.shuffle_buffer": 12, "augment.crop_area": 0.5}
    keys |= {"augment.crop_uniform": "side", "optimizer.momentum_dtype": "bfloat16"}
    config, run = tiny_config(tmp_path / "data", keys), tmp_path / "run"
    vit_jax.train(config, tmp_path / "alone")

    def assert_like_alone():
        states = (last_state(folder) for folder in (run, tmp_path / "alone"))
        assert_close(*({name: x.astype("f") for name, x in each.items()} for each in states), 1e-2)

    sharded = keys | {"runtime.shard_parameters": True}
    out, *_ = on_two_hosts(lambda n, own: tiny_flags(tmp_path / "data", run, sharded | own))
    assert json.loads(out[out.index("{") : out.index("}") + 1])["copies_left_out"] == 2
    assert_like_alone()
    assert len(vit_jax.load(run).seen.all) == 30

    # With one host's part gone, one device goes on from the checkpoint before.
    (run / f"checkpoints/{Checkpoints(run).steps()[-1]}/host_1.safetensors").unlink()
    vit_jax.train(config, run)
    assert list(run.glob("checkpoints/damaged-*"))
    assert_like_alone()


@pytest.mark.slow
def test_a_sweeps_trials_may_span_processes(colours, tmp_path):
    sweep = ["sweep", "--seeds=2", "--vary=optimizer.weight_decay=0.1,1e30", "--json"]
    out, _, other_out = on_two_hosts(
        lambda n, keys: sweep + tiny_flags(colours, tmp_path, {"optimizer.name": "sgd"} | keys)
    )
    rows = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    assert [(row["runs"], row["diverged"]) for row in rows] == [(2, 0), (0, 2)]
    assert "runs" not in other_out
