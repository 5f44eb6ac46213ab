import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src.compilation_cache import compress_executable

from tests.support import ROOT
from vit_jax.config import resolve
from vit_jax.runtime import cluster, startup

START = """
import os, jax
{before}
from vit_jax.config import resolve
from vit_jax.runtime import startup
startup.start(resolve({{}}, {{"runtime.devices": {devices}}}).runtime)
"""


def python(script, stderr=None, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, text=True, stderr=stderr
    )


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity")
@pytest.mark.parametrize(("devices", "expected"), [(0, 1), (3, 3)])
def test_the_device_count_follows_the_affinity_unless_overridden(devices, expected):
    one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    script = START.format(before=one_core, devices=devices) + "print(jax.device_count())"
    assert int(python(script)) == expected


@pytest.mark.slow
def test_compiled_code_is_reused_and_a_damaged_entry_is_replaced(tmp_path):
    script = START.format(before="", devices=1) + (
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)\n"
        "hits = []\n"
        "jax.monitoring.register_event_listener(lambda name, **_: hits.append('hits' in name))\n"
        "print(jax.jit(lambda x: x * 3 + 1)(2), any(hits))"
    )

    def run():
        return python(script, ANNOTATED_VIT_CACHE=str(tmp_path)).split()

    assert run() == ["7", "False"]
    (entry,) = tmp_path.rglob("*-cache")
    entry.write_bytes(entry.read_bytes()[:-9] + b"damaged!!")
    assert run() == ["7", "False"]
    assert run() == ["7", "True"]


@pytest.mark.slow
def test_reusing_compiled_code_prints_nothing_but_jaxs_own_warnings(tmp_path):
    script = START.format(before="import logging", devices=1) + (
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)\n"
        "jax.jit(lambda x: x * 3 + 1)(2)\n"
        "logging.getLogger('jax').warning('a warning')"
    )
    printed = [python(script, subprocess.STDOUT, ANNOTATED_VIT_CACHE=str(tmp_path)) for _ in "ab"]
    assert printed == ["a warning\n"] * 2


def test_an_entry_that_a_failed_write_cut_is_never_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path))
    (folder := tmp_path / "compiled").mkdir()
    (folder / "whole-cache").write_bytes(entry := compress_executable(os.urandom(999)))
    (folder / "cut-cache").write_bytes(entry[:500])
    startup.seal_cache()
    assert [file.name.partition(".")[0] for file in folder.glob("*.whole")] == ["whole-cache"]


@pytest.mark.parametrize(("listen_on", "bound"), [("", "127.0.0.1:9"), ("[::1]", "[::1]:9")])
def test_many_hosts_have_no_cache_and_listen_only_where_told(monkeypatch, listen_on, bound):
    monkeypatch.setattr(cluster, "_detect", lambda: cluster.Membership("127.0.0.1:9", 2, 0))
    monkeypatch.setattr(jax.distributed, "initialize", joined := mock.Mock())
    startup._enable_cache()
    startup.start(
        resolve({}, {"runtime.coordinator": "auto", "runtime.listen_on": listen_on}).runtime
    )
    assert joined.call_args.kwargs["coordinator_bind_address"] == bound
    assert jax.config.values["jax_compilation_cache_dir"] is None


@pytest.mark.parametrize(
    ("tasks", "environment", "devices"),
    [
        (2, {}, None),
        (16, {}, [1]),
        (4, {}, [4, 5, 6, 7]),
        (16, {"JAX_LOCAL_DEVICE_IDS": "5"}, None),
        (16, {"CUDA_VISIBLE_DEVICES": "1"}, None),
        (4, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, None),
        (16, {"CUDA_VISIBLE_DEVICES": ""}, [1]),
    ],
    ids=["one task", "a task a GPU", "two tasks", "by hand", "one bound", "two bound", "unknown"],
)
def test_a_slurm_task_takes_its_share_of_the_nodes_gpus(monkeypatch, tasks, environment, devices):
    """On two nodes of 8 GPUs. With None, JAX takes JAX_LOCAL_DEVICE_IDS, or all that it sees."""
    from jax._src.clusters import ClusterEnv, SlurmCluster

    monkeypatch.setattr(ClusterEnv, "_cluster_types", [SlurmCluster])  # Others use the network.
    monkeypatch.setattr(jax.distributed, "initialize", joined := mock.Mock())
    slurm = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_NTASKS": str(tasks),
        "SLURM_PROCID": "1",
        "SLURM_LOCALID": "1" if tasks > 2 else "0",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
    }
    with mock.patch.dict(os.environ, slurm | environment, clear=True):
        cluster.join(resolve({}, {"runtime.coordinator": "auto"}).runtime)
    assert joined.call_args.args[1:] == (tasks, 1, devices)


@pytest.mark.slow
def test_sigterm_still_stops_a_process_that_has_joined_a_cluster():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        keys = {"runtime.coordinator": f"127.0.0.1:{probe.getsockname()[1]}"}
    script = f"""
import signal
from vit_jax.config import resolve
from vit_jax.runtime import startup
startup.start(resolve({{}}, {keys | {"runtime.num_processes": 1}}).runtime)
signal.raise_signal(signal.SIGTERM)
"""
    with pytest.raises(subprocess.CalledProcessError) as stopped:
        python(script)
    assert stopped.value.returncode == -signal.SIGTERM


@pytest.mark.slow
def test_the_compiler_gets_a_colour_transform_right_at_196_px(monkeypatch):
    """jaxlib 0.10.2 gets 5,646 of these pixels wrong, which is why requirements.txt excludes it."""
    for name in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):  # Compile as a real run does.
        monkeypatch.delenv(name, raising=False)
    script = START.format(before="import numpy as np", devices=0) + (
        "random = np.random.default_rng(0)\n"
        "matrix = random.normal(size=(3, 3)).astype('float32')\n"
        "pixels = random.normal(size=(196 * 196, 3)).astype('float32')\n"
        "found = jax.jit(jax.vmap(lambda pixel: ((matrix @ pixel) ** 2).sum()))(pixels)\n"
        "expected = ((pixels @ matrix.T) ** 2).sum(axis=1)\n"
        "print((~np.isclose(found, expected, rtol=1e-3, atol=1e-4)).sum())"
    )
    assert int(python(script)) == 0, "Install the JAX that requirements.txt asks for."
