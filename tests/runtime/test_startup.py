import os
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src.compilation_cache import compress_executable

from tests.support import ROOT
from vit_jax.config import resolve
from vit_jax.runtime import compile_cache, startup

START = """
import os, jax
{before}
from vit_jax.config import resolve
from vit_jax.runtime import startup
startup.start(resolve({{}}, {{"runtime.devices": {devices}}}).runtime)
"""


def python(script, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, text=True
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


def test_an_entry_that_a_failed_write_cut_is_never_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("ANNOTATED_VIT_CACHE", str(tmp_path))
    (folder := tmp_path / "compiled").mkdir()
    (folder / "whole-cache").write_bytes(entry := compress_executable(os.urandom(999)))
    (folder / "cut-cache").write_bytes(entry[:500])
    compile_cache.seal()
    assert [file.name.partition(".")[0] for file in folder.glob("*.whole")] == ["whole-cache"]


@pytest.mark.parametrize(("listen_on", "bound"), [("", "127.0.0.1:9"), ("[::1]", "[::1]:9")])
def test_many_hosts_have_no_cache_and_listen_only_where_told(monkeypatch, listen_on, bound):
    monkeypatch.setattr(startup, "_detect", lambda: ("127.0.0.1:9", 2, 0, None))
    monkeypatch.setattr(jax.distributed, "initialize", joined := mock.Mock())
    compile_cache.enable()
    startup.start(
        resolve({}, {"runtime.coordinator": "auto", "runtime.listen_on": listen_on}).runtime
    )
    assert joined.call_args.kwargs["coordinator_bind_address"] == bound
    assert jax.config.values["jax_compilation_cache_dir"] is None
