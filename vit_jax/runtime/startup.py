"""JAX's process-wide settings. They are made when work starts, and never on import."""

import contextlib
import ctypes
import os
import platform

import jax
import joblib
from ml_collections import ConfigDict

from vit_jax.runtime import compile_cache

# With more devices, each one's part of a usual batch would be less than one micro-batch.
MAX_CPU_DEVICES = 16


def usable_cores() -> int:
    """Counts the physical cores within this process's affinity and its container's limit."""
    return joblib.cpu_count(only_physical_cores=True)


def start(runtime: ConfigDict) -> None:
    """Sets up the compilation cache, the CPU's devices, and the connection to any other hosts.

    Whatever the caller has already set in JAX stays as it is.
    """
    if runtime.coordinator or jax.distributed.is_initialized():
        compile_cache.disable()
    else:
        compile_cache.enable()
    _split_cpu(runtime.devices)
    if runtime.coordinator and not jax.distributed.is_initialized():
        from vit_jax.runtime import cluster

        cluster.join(runtime)
    compile_cache.silence_false_alarm()  # It starts JAX, and so comes last.


def _split_cpu(devices: int) -> None:
    """Makes each core a device. One core on its own examples beats all cores on each product."""
    set_in_config = jax.config.values["jax_num_cpu_devices"] > 0
    set_by_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if set_in_config or set_by_flag:
        return
    with contextlib.suppress(RuntimeError):  # If JAX is already running, its devices are used.
        jax.config.update("jax_num_cpu_devices", devices or min(usable_cores(), MAX_CPU_DEVICES))


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks, whose pages each step would fault in again.

    The setting holds for the whole process, so only the commands that train or serve ask for it.
    """
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        trim_threshold = -1  # M_TRIM_THRESHOLD in malloc.h.
        mmap_max = -4  # M_MMAP_MAX.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
