"""JAX's process-wide settings. They are made when work starts, and never on import."""

import contextlib
import os

import jax
import joblib
from ml_collections import ConfigDict

from vit_jax.messages import InputError
from vit_jax.runtime import compile_cache

MAX_CPU_DEVICES = 16  # Past this, a device's share of a usual batch is less than one micro-batch.


def usable_cores() -> int:
    """The physical cores that this process may use, within its affinity and container limits."""
    return joblib.cpu_count(only_physical_cores=True)


def start(runtime: ConfigDict) -> None:
    """Joins the other hosts and splits the CPU into devices. The caller's own settings win."""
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


def _join(runtime: ConfigDict) -> None:
    if runtime.coordinator == "auto":  # Slurm, Open MPI, Kubernetes and TPU pods.
        try:
            return jax.distributed.initialize()
        except ValueError as error:
            raise InputError(
                f"runtime.coordinator=auto found no cluster ({error}). Give HOST:PORT instead."
            ) from error
    if not runtime.coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"runtime.coordinator={runtime.coordinator!r} must be auto or HOST:PORT.")
    if runtime.process_id >= runtime.num_processes:
        raise InputError(
            f"runtime.process_id={runtime.process_id} must be less than "
            f"runtime.num_processes={runtime.num_processes}. Set both on every host."
        )
    jax.distributed.initialize(
        runtime.coordinator,
        runtime.num_processes,
        runtime.process_id,
        cluster_detection_method="deactivate",  # Detection would query cloud metadata servers.
        coordinator_bind_address=runtime.coordinator,  # The default is every interface.
    )
