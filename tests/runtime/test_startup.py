import os
import subprocess
import sys

import pytest

from tests.support import ROOT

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
