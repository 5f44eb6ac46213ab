"""Joins the processes of a run on many hosts: by hand, or under Slurm, Open MPI or a TPU pod."""

import dataclasses
import math
import os

import jax
from ml_collections import ConfigDict

from vit_jax.messages import InputError

DETECTION_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Membership:
    """This process's place in the cluster."""

    coordinator: str  # HOST:PORT.
    num_processes: int
    process_id: int
    # The GPUs to use. With None, JAX takes those of JAX_LOCAL_DEVICE_IDS, or else all that it sees.
    local_device_ids: list[int] | None = None


def join(runtime: ConfigDict) -> None:
    """Connects to the coordinator, and returns once every process has."""
    member = _detect() if runtime.coordinator == "auto" else _as_configured(runtime)
    # By default, JAX's coordinator would listen on every interface.
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", member.coordinator)
    if runtime.listen_on:
        port = member.coordinator.rpartition(":")[2]
        bind_address = f"{runtime.listen_on}:{port}"
    # JAX's preemption service would take SIGTERM for itself, and the process would run on.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        member.coordinator,
        member.num_processes,
        member.process_id,
        member.local_device_ids,
        cluster_detection_method="deactivate",  # Detection would query cloud metadata servers.
        coordinator_bind_address=bind_address,
    )


def _as_configured(runtime: ConfigDict) -> Membership:
    if not runtime.coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"runtime.coordinator={runtime.coordinator!r} must be auto or HOST:PORT.")
    if runtime.process_id >= runtime.num_processes:
        raise InputError(
            f"runtime.process_id={runtime.process_id} must be less than "
            f"runtime.num_processes={runtime.num_processes}. Set both on every host."
        )
    return Membership(runtime.coordinator, runtime.num_processes, runtime.process_id)


def _detect() -> Membership:
    """Runs JAX's detection of clusters.

    The import is private, since JAX has no public way to learn the address before it listens.
    """
    from jax._src.clusters import ClusterEnv

    given = os.environ.get("JAX_COORDINATOR_ADDRESS")
    coordinator, num_processes, process_id, rank_on_node = (
        ClusterEnv.auto_detect_unset_distributed_params(
            given, None, None, None, None, DETECTION_SECONDS
        )
    )
    if coordinator is None or num_processes is None or process_id is None:
        raise InputError("runtime.coordinator=auto found no cluster. Give HOST:PORT instead.")
    devices = _own_gpus(rank_on_node[0]) if rank_on_node else None
    return Membership(coordinator, num_processes, process_id, devices)


def _own_gpus(rank_on_node: int) -> list[int] | None:
    """Divides a node's GPUs among its processes. JAX by itself would give each process only one."""
    processes = _processes_on_node()
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or processes == 1:
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible or not processes:  # Without both numbers, assume a process for each GPU.
        return [rank_on_node]
    each = len(visible.split(",")) // processes
    # With --gpus-per-task, Slurm has done the dividing, and a process sees only its own GPUs.
    if each == 0 or "SLURM_GPUS_PER_TASK" in os.environ:
        return None
    return list(range(rank_on_node * each, (rank_on_node + 1) * each))


def _processes_on_node() -> int | None:
    if count := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(count)
    if nodes := os.environ.get("SLURM_STEP_NUM_NODES"):
        return math.ceil(int(os.environ["SLURM_NTASKS"]) / int(nodes))
    return None
