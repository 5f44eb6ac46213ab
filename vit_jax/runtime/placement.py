"""Which devices do the work, and how batches and weights are laid out over them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.messages import InputError, RunError
from vit_jax.runtime.kernels import LayerOptions
from vit_jax.runtime.kernels.table import platform_of

AXIS = "data"  # The name of the mesh's one axis, along which a batch is split.


@dataclasses.dataclass(frozen=True)
class Runtime:
    """The config's `runtime` keys of the same names."""

    devices: int = 0
    micro_batch: int = 0
    fast_layers: bool = True
    remat: bool = False
    shard_parameters: bool = False
    skip_unread: bool = False  # The key `model.skip_unread`.
    batch_size: int = 0  # The flag `--batch-size`.


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices of a run or of a loaded model, and how much each takes at once."""

    mesh: Mesh
    micro_batch: int  # The most examples in one pass on one device, or 0 for no limit.
    shard_parameters: bool
    layers: LayerOptions
    batch_size: int = 0  # For inference, over all devices. With 0, `Forward` chooses it.

    @classmethod
    def choose(cls, runtime: Runtime, cpu_micro_batch: int, bytes_per_device: int) -> Self:
        """Picks the devices.

        `cpu_micro_batch` is how many examples' activations fit a core's cache.
        """
        count = _devices_per_host(runtime, bytes_per_device)
        devices = [
            device
            for host in range(jax.process_count())
            for device in jax.local_devices(host)[:count]
        ]
        default_micro_batch = cpu_micro_batch if jax.default_backend() == "cpu" else 0
        layers = LayerOptions(
            platform_of(jax.local_devices()[:count]) if runtime.fast_layers else None,
            runtime.remat,
            runtime.fast_layers and runtime.skip_unread,
        )
        return cls(
            mesh=Mesh(devices, (AXIS,)),
            micro_batch=runtime.micro_batch or default_micro_batch,
            shard_parameters=runtime.shard_parameters,
            layers=layers,
            batch_size=runtime.batch_size,
        )

    def describe(self) -> str:
        """Names the devices, as in "16 x GPU (NVIDIA H100) on 2 hosts"."""
        device = self.mesh.devices.flat[0]
        text = f"{self.mesh.size} x {device.platform.upper()}"
        if device.platform != "cpu":
            text += f" ({device.device_kind})"
        if jax.process_count() > 1:
            text += f" on {jax.process_count()} hosts"
        return text

    def micro_batches_for(self, examples: int) -> int:
        """Returns how many micro-batches keep each to `micro_batch` examples on a device."""
        return math.ceil(examples / self.mesh.size / self.micro_batch) if self.micro_batch else 1

    def local_indices(self, examples: int, micro_batches: int, paired: bool = False) -> np.ndarray:
        """Returns this host's rows of a batch, padded to divide into devices and micro-batches.

        With `paired`, each device gets an even number of rows, since Mixup blends neighbours.
        """
        unit = self.mesh.size * math.lcm(micro_batches, 2 if paired else 1)
        indices = np.arange(math.ceil(examples / unit) * unit, dtype=np.int32)
        return np.split(indices, jax.process_count())[jax.process_index()]

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def put_batch(self, local: Any) -> Any:
        """Joins every host's part of a batch into arrays that are spread over the devices."""
        sharding = NamedSharding(self.mesh, PartitionSpec(AXIS))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), local)

    def weight_sharding(self, array: Any) -> NamedSharding:
        """Returns where an array of the training state goes.

        Each device normally has a copy. With `shard_parameters`, a matrix is sliced along its
        longest axis that divides evenly among the devices.
        """
        divisible_sizes = [size if size % self.mesh.size == 0 else 0 for size in array.shape]
        can_be_sliced = len(array.shape) >= 2 and any(divisible_sizes)
        if not (self.shard_parameters and can_be_sliced):
            return self.replicated
        axes_before = [None] * int(np.argmax(divisible_sizes))
        return NamedSharding(self.mesh, PartitionSpec(*axes_before, AXIS))

    def put_weights(self, tree: Any) -> Any:
        """Puts NumPy arrays, which must be the same on every host, on the devices."""

        def put(x: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(x.shape, self.weight_sharding(x), x.__getitem__)

        return jax.tree.map(put, tree)


def _devices_per_host(runtime: Runtime, bytes_per_device: int) -> int:
    available = jax.local_device_count()
    platform = jax.default_backend()
    if runtime.devices > available:
        raise InputError(
            f"runtime.devices={runtime.devices}, but JAX has {available} {platform} device(s) "
            "on this host. Lower it. (A CPU is split into devices only before JAX first runs.)"
        )
    if runtime.devices or platform != "cpu" or runtime.shard_parameters:
        return runtime.devices or available
    # Each CPU device has its own copy of the weights. Together they may take a quarter of memory.
    copies_that_fit = psutil.virtual_memory().total // 4 // bytes_per_device
    return max(1, min(available, copies_that_fit))


def split_micro_batches(batch: Any, micro_batches: int) -> Any:
    """[examples, ...] -> [micro_batches, examples / micro_batches, ...], dealt out like cards.

    Dealt like this, a micro-batch holds the same examples however many devices share the batch.
    """
    return jax.tree.map(
        lambda x: x.reshape(len(x) // micro_batches, micro_batches, *x.shape[1:]).swapaxes(0, 1),
        batch,
    )


def join_micro_batches(batch: Any) -> Any:
    """Undoes `split_micro_batches`."""
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 0, 2), batch)


OUT_OF_MEMORY = """Out of device memory ({cause}). To need less, in order of cost:
  --config.train.accumulate=N             split each batch into N micro-batches
  --config.runtime.remat=true             recompute activations in the backward pass
  --config.runtime.shard_parameters=true  with several devices, give each a slice of the weights
  --config.train.precision=bfloat16
  or a smaller train.batch_size, data.image_size or model.size."""


@contextlib.contextmanager
def explain_out_of_memory(advice: str = OUT_OF_MEMORY) -> Iterator[None]:
    """Turns running out of memory, on the host or on a device, into an error with advice."""
    try:
        yield
    except MemoryError as error:
        raise RunError(
            "This machine's own memory ran out. Use less data (data.train_limit), or read images "
            "as they are needed (runtime.stream=always)."
        ) from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of mem" in str(error):
            raise RunError(advice.format(cause=str(error).partition("\n")[0])) from error
        raise


CPU_MICRO_BATCH_TOKENS = 512
CPU_MICRO_BATCH_PIXELS = 16 * 32 * 32  # For a model that begins with convolutions.


def cpu_micro_batch(module: nn.Module, image_size: tuple[int, int]) -> int:
    """Returns how many examples a CPU core should take at once.

    Too few make thin matrices, which multiply slowly. Too many push the activations out of the
    core's cache, and every element-wise step then waits for memory.
    """
    if hasattr(module, "patch_grid") and not getattr(module, "stem", None):
        return max(1, CPU_MICRO_BATCH_TOKENS // math.prod(module.patch_grid(image_size)))
    return max(1, CPU_MICRO_BATCH_PIXELS // math.prod(image_size))
