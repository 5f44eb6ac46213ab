"""The step on its devices: where the state and the batches go, and compiling for them."""

import copy
import dataclasses
import functools
import math
import re
import time
from typing import Any, Self

import flax.linen as nn
import jax
import numpy as np
import psutil
from jax.sharding import PartitionSpec
from ml_collections import ConfigDict

from vit_jax.config.builders import build_runtime
from vit_jax.config.keys import flatten
from vit_jax.data.loader import Batch, Loader
from vit_jax.messages import InputError, RunError, say
from vit_jax.models.backbone import STORED
from vit_jax.runtime import compile_cache
from vit_jax.runtime.batch_norm import noting_batch_norms
from vit_jax.runtime.placement import AXIS, OUT_OF_MEMORY, Placement
from vit_jax.tasks.task import Metrics, Task, first_context
from vit_jax.training.model import Model
from vit_jax.training.optimizer import TRACED, Optimizer
from vit_jax.training.step import HELPER, TrainState, Variables
from vit_jax.workdir.metadata import Weights


class CompiledStep:
    """Called as `step(state, batch)`. Making one compiles nothing."""

    def __init__(
        self,
        function: functools.partial[tuple[TrainState, Metrics]],
        config: ConfigDict,
        task: Task,
        model: Model,
        optimizer: Optimizer,
        loader: Loader,
        constants: Any = None,
    ) -> None:
        self.function, self.model, self.constants = function, model, constants
        self.optimizer, self.seed, self.sampler = optimizer, np.uint32(config.seed), loader.sampler
        self.compile_seconds = 0.0
        self._cache: dict[Any, Any] = {}  # Copies from `with_values` share it.
        sample = loader.sample(np.zeros(2, int)) if model.helper else None

        def create(seed: jax.Array, inputs: Any) -> TrainState:
            key = jax.random.split(jax.random.key(seed))[0]
            variables = model.init(key, inputs)
            if model.helper and model.views and sample:
                batch = jax.tree.map(jax.numpy.asarray, sample)
                views = model.views(jax.random.key(0), batch) | first_context(task)
                variables = _with_helper(jax.random.fold_in(key, 1), model, task, variables, views)
            return TrainState.create(
                variables,
                optimizer.transformation(),
                ema=config.train.ema_decay > 0,
                is_trainable=lambda name: optimizer.scale(name) > 0,
                task_state=task.initial_state(),
            )

        self._create = jax.jit(create)
        self.shapes: TrainState = self._create.eval_shape(self.seed, model.init_inputs)
        self.placement = Placement.choose(
            build_runtime(config), model.cpu_micro_batch, self._state_bytes()
        )
        self.shardings = jax.tree.map(self.placement.weight_sharding, self.shapes)

        self.micro_batches, largest = config.train.accumulate, loader.sampler.largest_batch
        # BatchNorm sees one micro-batch, so there the size matters.
        if not self.shapes.batch_stats:
            self.micro_batches = max(self.micro_batches, self.placement.micro_batches_for(largest))
        # Mixup and CutMix blend neighbours in a batch, which must therefore be on one device.
        self._paired = any(flatten(config).get(f"augment.{x}_alpha") for x in ("mixup", "cutmix"))
        self.indices = self.placement.local_indices(largest, self.micro_batches, self._paired)

    def _state_bytes(self) -> int:
        size = 4 * sum(x.size for x in jax.tree.leaves((self.shapes, self.shapes.params)))
        if jax.default_backend() == "cpu" and size > psutil.virtual_memory().total:
            raise InputError(
                f"Training this model takes {size >> 30:,} GiB, which this machine does not have. "
                "Lower model.width or model.depth."
            )
        return size

    def with_values(self, seed: int, optimizer: Optimizer) -> Self:
        """A step with another seed and other `TRACED` settings, which needs no compiling."""
        other = copy.copy(self)
        other.seed, other.optimizer = np.uint32(seed), optimizer
        return other

    def initial_state(
        self, stored: Weights | None = None, head: Weights | None = None
    ) -> TrainState:
        """A new state, or the stored one, on the devices. `head` replaces pretrained weights."""
        if stored is not None:
            filled = self.shapes.filled(stored)
            return self.placement.put_weights(jax.tree.map(np.asarray, filled))
        if "create" not in self._cache:
            # It runs once, and optimising its code would take longer than all that that saves.
            hasty = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
            self._cache["create"] = jax.jit(
                self._create, out_shardings=self.shardings, compiler_options=hasty
            )
        inputs = self.model.init_inputs | head if head else self.model.init_inputs
        return jax.block_until_ready(self._cache["create"](self.seed, inputs))

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """The new state takes over the old one's memory, so the old one cannot be used again."""
        return self.compiled(state, batch)(state, batch, *self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        if "constants" not in self._cache:
            self._cache["constants"] = self.placement.put_weights(self.constants)
        settings = {name: np.float32(getattr(self.optimizer.settings, name)) for name in TRACED}
        return self._cache["constants"], self.seed, settings

    def compiled(self, state: TrainState, batch: Batch) -> Any:
        shapes = (batch.get("size"), *(x.shape for x in jax.tree.leaves(batch)))
        if shapes not in self._cache:
            jax.block_until_ready(state)
            started = time.perf_counter()
            self._cache[shapes] = self._compile(state, batch)
            self.compile_seconds += time.perf_counter() - started
        return self._cache[shapes]

    def _compile(self, state: TrainState, batch: Batch) -> Any:
        try:
            traced = self.trace(state, batch)
        except (NotImplementedError, TypeError) as error:
            if not self.placement.layers.kernels_for or not re.search(
                "custom_(lin|vjp)", str(error)
            ):
                raise
            say("Note: using the reference implementation: the kernels have no forward derivative.")
            plain = dataclasses.replace(self.placement.layers, kernels_for=None)
            self.placement = dataclasses.replace(self.placement, layers=plain)
            traced = self.trace(state, batch)
        compiled = traced.lower().compile()
        compile_cache.seal()
        if jax.default_backend() == "cpu" and (memory := compiled.memory_analysis()):
            # An accelerator reports that it is full. On a CPU the system just kills the process.
            needed = memory.temp_size_in_bytes * len(self.placement.mesh.local_devices)
            if needed > psutil.virtual_memory().total:
                raise RunError(OUT_OF_MEMORY.format(cause=f"a step needs {needed >> 30} GiB"))
        return compiled

    def trace(self, state: TrainState, batch: Batch) -> Any:
        """It takes shapes too, and can be lowered for a platform that is not here."""
        # Each device runs its own micro-batches, and they meet once, to sum their gradients.
        if self.placement.mesh.size > 1:
            with noting_batch_norms() as known:
                traced = self._trace(state, batch, AXIS)
            # Only the compiler can tell how a layer of the user's own combines its statistics.
            if all(name.rpartition("/")[0] in known for name in state.batch_stats):
                return traced
        return self._trace(state, batch, None)

    def _trace(self, state: TrainState, batch: Batch, axis_name: str | None) -> Any:
        placement, unit = self.placement, math.lcm(self.micro_batches, 2 if self._paired else 1)
        rows = math.ceil(self.sampler.largest_batch / unit) * unit
        # With sharded weights only the gradient is computed device by device, and not the update.
        mesh = placement.mesh if axis_name and placement.shard_parameters else None

        def step(state: TrainState, batch: Batch, constants: Any, seed: Any, settings: Any) -> Any:
            if state.batch_stats and not axis_name:  # The devices' padding would count in them.
                batch = jax.tree.map(lambda x: x[:rows], batch)
            with placement.layers.applied():
                return self.function(
                    state,
                    batch,
                    jax.random.split(jax.random.key(seed))[1],
                    optimizer=self.optimizer.transformation(**settings, devices=mesh or axis_name),
                    total_steps=self.optimizer.total_steps,
                    constants=constants,
                    micro_batches=self.micro_batches,
                    batch_sizes=(self.sampler.smallest_batch, self.sampler.largest_batch),
                    skip_unread=placement.layers.skip_unread,
                    axis_name=axis_name,
                    mesh=mesh,
                )

        whole, split = PartitionSpec(), PartitionSpec(AXIS)
        specs = (whole, split, whole, whole, whole)
        on_each = jax.shard_map(
            step, mesh=placement.mesh, in_specs=specs, out_specs=whole, check_vma=False
        )
        outputs = (self.shardings, placement.replicated)
        jitted = jax.jit(
            on_each if axis_name and not mesh else step, donate_argnums=0, out_shardings=outputs
        )
        return jitted.trace(state, batch, *self._arguments())


def _with_helper(
    key: jax.Array, model: Model, task: Task, variables: Variables, views: Batch
) -> Variables:
    """Adds first weights for the task's helper, by running the task's forward pass once."""

    def run(helper: nn.Module) -> None:
        bound = model.module.bind(variables, rngs={"params": key}, mutable=True)
        task.forward(bound, views | {"average": bound, "helper": helper, "average_helper": helper})

    helper: Any = model.helper
    own = helper.init(key, method=run, mutable=STORED)
    return variables | {name: variables.get(name, {}) | {HELPER: own[name]} for name in own}
