"""A task on its devices: where the state and the batches go, and the step compiled for them."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from vit_jax.data.batches import read_batches
from vit_jax.runtime import compile_cache
from vit_jax.runtime.placement import AXIS, Placement
from vit_jax.tasks.task import Batch, Metrics, Task
from vit_jax.training.optimizer import build_optimizer, schedule
from vit_jax.training.state import TrainState
from vit_jax.training.step import train_step
from vit_jax.workdir.metadata import Weights


class Trainer:
    """Making one compiles nothing."""

    def __init__(self, task: Task, config: ConfigDict) -> None:
        self.task, self.config = task, config
        self.total_steps = config.train.epochs * task.steps_per_epoch
        self.schedule = schedule(config, task.steps_per_epoch)
        self.optimizer = build_optimizer(config, self.schedule, task.rate_scale)
        # The seed is an argument of compiled code, so that a new seed needs no new compiling.
        self.seed = np.uint32(config.seed)

        def create(seed: jax.Array, inputs: Any) -> TrainState:
            variables = task.init(jax.random.split(jax.random.key(seed))[0], inputs)
            return TrainState.create(task, variables, self.optimizer, config.train.ema_decay > 0)

        self._create = create
        self.shapes: TrainState = jax.jit(create).eval_shape(self.seed, task.init_inputs)
        weights = self.shapes.weights()
        self.parameters = sum(x.size for name, x in weights.items() if name.startswith("params/"))
        state_bytes = 4 * sum(x.size for x in jax.tree.leaves((self.shapes, self.shapes.params)))
        self.placement = Placement.choose(config.runtime, task.cpu_micro_batch, state_bytes)
        self.shardings = jax.tree.map(self.placement.weight_sharding, self.shapes)

        self.passes = config.train.accumulate
        if not self.shapes.batch_stats:  # BatchNorm sees one pass at a time, so there it matters.
            self.passes = max(self.passes, self.placement.passes_for(task.largest_batch))
        self.places = self.placement.local_places(task.largest_batch, self.passes, task.paired)
        self._compile_seconds = 0.0
        self._compiled: dict[Any, Any] = {}

    def start(self, stored: Weights | None = None) -> TrainState:
        """A new state, or the stored one, on the devices."""
        self.task.prepare(self.placement)
        self._loss_inputs = self.placement.put_weights(self.task.loss_inputs)
        if stored is not None:
            leaves = [np.asarray(stored[name]) for name in self.shapes.named_arrays()]
            return self.placement.put_weights(
                jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)
            )
        return jax.jit(self._create, out_shardings=self.shardings)(self.seed, self.task.init_inputs)

    def batches(self, steps: range) -> Iterator[Batch]:
        """This host reads only its own rows."""

        def read(step: int) -> Batch:
            rows = self.task.rows(step)
            batch = self.task.read(rows[self.places % len(rows)], step)
            return batch | {"place": self.places, "real": self.places < len(rows)}

        return map(self.placement.put_batch, read_batches(read, steps, streamed=self.task.streamed))

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """The new state takes over the old one's memory, so the old one can't be used again."""
        return self.compiled_step(state, batch)(state, batch, self._loss_inputs, self.seed)

    def compiled_step(self, state: TrainState, batch: Batch) -> Any:
        shapes = tuple(array.shape for array in batch.values())
        if shapes not in self._compiled:
            jax.block_until_ready(state)
            started = time.perf_counter()
            self._compiled[shapes] = self._compile(state, batch)
            self._compile_seconds += time.perf_counter() - started
        return self._compiled[shapes]

    def take_compile_seconds(self) -> float:
        """The time spent compiling since this was last asked."""
        seconds, self._compile_seconds = self._compile_seconds, 0.0
        return seconds

    def _compile(self, state: TrainState, batch: Batch) -> Any:
        placement = self.placement
        # With whole weights on each device, each runs its own passes and they meet once, to sum
        # gradients. With sharded weights, the compiler decides what to exchange, and when.
        axis_name = AXIS if placement.mesh.size > 1 and not placement.shard_parameters else None

        def step(state: TrainState, batch: Batch, loss_inputs: Any, seed: jax.Array) -> Any:
            with placement.layers.applied(axis_name):
                return train_step(
                    state,
                    batch,
                    loss_inputs,
                    jax.random.split(jax.random.key(seed))[1],
                    task=self.task,
                    optimizer=self.optimizer,
                    passes=self.passes,
                    ema_decay=self.config.train.ema_decay,
                    axis_name=axis_name,
                )

        whole, split = PartitionSpec(), PartitionSpec(AXIS)
        on_each = jax.shard_map(
            step,
            mesh=placement.mesh,
            in_specs=(whole, split, whole, whole),
            out_specs=whole,
            check_vma=False,
        )
        outputs = (self.shardings, placement.replicated)
        jitted = jax.jit(on_each if axis_name else step, donate_argnums=0, out_shardings=outputs)
        compiled = jitted.lower(state, batch, self._loss_inputs, self.seed).compile()
        compile_cache.seal()
        if jax.default_backend() == "cpu" and (memory := compiled.memory_analysis()):
            # An accelerator reports that it is full. On a CPU the system just kills the process.
            needed = memory.temp_size_in_bytes * len(placement.mesh.local_devices)
            if needed > psutil.virtual_memory().total:
                raise MemoryError(f"a step needs {needed / 2**30:.0f} GiB")
        return compiled
