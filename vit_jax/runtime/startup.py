"""JAX's process-wide settings. They are made when work starts, and never on import."""

import contextlib
import ctypes
import os
import platform
from typing import Any

import jax
import joblib
from ml_collections import ConfigDict

from vit_jax.messages import InputError
from vit_jax.runtime import compile_cache

MAX_CPU_DEVICES = 16  # Past this, a device's part of a usual batch is less than one micro-batch.


def usable_cores() -> int:
    """The physical cores that this process may use, within its affinity and container limits."""
    return joblib.cpu_count(only_physical_cores=True)


def start(runtime: ConfigDict) -> None:
    """Joins the other hosts and splits the CPU into devices. The caller's own settings win."""
    if runtime.coordinator or jax.distributed.is_initialized():
        compile_cache.disable()
    else:
        compile_cache.enable()
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if not chosen:
        # One core on a whole micro-batch beats all cores on each small product, so each core
        # becomes a device. This fails if JAX is already running; its devices are then used.
        with contextlib.suppress(RuntimeError):
            count = runtime.devices or min(usable_cores(), MAX_CPU_DEVICES)
            jax.config.update("jax_num_cpu_devices", count)
    if runtime.coordinator and not jax.distributed.is_initialized():
        _join(runtime)


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks, whose pages each step would fault in again.

    This holds for the whole process, so only the commands that train or serve ask for it.
    """
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _join(runtime: ConfigDict) -> None:
    address, count, number = runtime.coordinator, runtime.num_processes, runtime.process_id
    devices = None
    if address == "auto":  # Slurm, Open MPI, Kubernetes and TPU pods.
        address, count, number, devices = _detect()
    elif not address.rpartition(":")[2].isdigit():
        raise InputError(f"runtime.coordinator={address!r} must be auto or HOST:PORT.")
    elif number >= count:
        raise InputError(
            f"runtime.process_id={number} must be less than runtime.num_processes={count}. Set "
            "both on every host."
        )
    chosen = runtime.listen_on and f"{runtime.listen_on}:{address.rpartition(':')[2]}"
    jax.distributed.initialize(
        address,
        count,
        number,
        devices,
        cluster_detection_method="deactivate",  # Detection would query cloud metadata servers.
        # JAX's default is every interface.
        coordinator_bind_address=chosen or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
    )


def _detect() -> tuple[Any, ...]:
    """What `jax.distributed.initialize` would find. It offers no way to learn the address first."""
    from jax._src.clusters import ClusterEnv

    given = os.environ.get("JAX_COORDINATOR_ADDRESS")
    found = ClusterEnv.auto_detect_unset_distributed_params(given, None, None, None, None, 300)
    if None in found[:3]:
        raise InputError("runtime.coordinator=auto found no cluster. Give HOST:PORT instead.")
    return found
