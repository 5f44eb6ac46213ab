"""The step on its devices: where the state and the batches go, and compiling for them."""

import dataclasses
import functools
import math
import re
import time
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import PartitionSpec

from vit_jax.config.builders import build_runtime
from vit_jax.config.keys import flatten
from vit_jax.data.loader import Batch
from vit_jax.messages import InputError, RunError, say
from vit_jax.runtime import startup
from vit_jax.runtime.placement import AXIS, OUT_OF_MEMORY, Placement
from vit_jax.tasks.task import Metrics
from vit_jax.training.experiment import Experiment
from vit_jax.training.optimizer import TRACED, Optimizer
from vit_jax.training.state import TrainState
from vit_jax.training.step import train_step
from vit_jax.workdir.metadata import Weights


class CompiledStep:
    """`train_step` for an experiment, called as `step(state, batch)` and compiled on first use."""

    def __init__(self, experiment: Experiment, optimizer: Optimizer) -> None:
        config = experiment.config
        self.experiment = experiment
        self.optimizer = optimizer
        self.seed = np.uint32(config.seed)
        self.compile_seconds = 0.0  # The total so far.
        self._cache: dict[Any, Any] = {}  # Shared with the copies that `variants.py` makes.
        self.function = functools.partial(
            train_step,
            model=experiment.model.trained_part,
            task=experiment.objective,
            augment=experiment.augment,
            helper=experiment.helper,
            ema_decay=config.train.ema_decay,
        )

        self._create = jax.jit(functools.partial(_new_state, experiment, optimizer))
        self.shapes: TrainState = self._create.eval_shape(self.seed, experiment.model.init_inputs)
        self.placement = Placement.choose(
            build_runtime(config), experiment.model.cpu_micro_batch, _state_bytes(self.shapes)
        )
        self.shardings = jax.tree.map(self.placement.weight_sharding, self.shapes)
        self.precision = config.train.precision
        if self.precision == "auto":
            from vit_jax.runtime.precision import resolved_precision

            self.precision = resolved_precision("auto", self.shapes.frozen | self.shapes.params)

        largest = experiment.loader.sampler.largest_batch
        self.micro_batches = config.train.accumulate
        if not self.shapes.batch_stats:  # BatchNorm's result depends on a micro-batch's size.
            self.micro_batches = max(self.micro_batches, self.placement.micro_batches_for(largest))
        # Mixup and CutMix blend neighbours in a batch, which must therefore be on one device.
        self._paired = any(flatten(config).get(f"augment.{x}_alpha") for x in ("mixup", "cutmix"))
        self.indices = self.placement.local_indices(largest, self.micro_batches, self._paired)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """The new state takes over the old one's memory, so the old one cannot be used again."""
        return self.compiled(state, batch)(state, batch, *self._arguments())

    def initial_state(self, stored: Weights | None = None) -> TrainState:
        """Returns the stored state, or else a new one, on the devices."""
        if stored is not None:
            return self.placement.put_weights(jax.tree.map(np.asarray, self.shapes.filled(stored)))
        if "create" not in self._cache:
            # This code runs once, so optimising it would take longer than it saves.
            hasty = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
            self._cache["create"] = jax.jit(
                self._create, out_shardings=self.shardings, compiler_options=hasty
            )
        inputs = self.experiment.model.init_inputs
        return jax.block_until_ready(self._cache["create"](self.seed, inputs))

    def compiled(self, state: TrainState, batch: Batch) -> Any:
        """Returns the compiled step for batches of this shape."""
        shapes = (batch.get("size"), *(x.shape for x in jax.tree.leaves(batch)))
        if shapes not in self._cache:
            jax.block_until_ready(state)
            started = time.perf_counter()
            self._cache[shapes] = self._compile(state, batch)
            self.compile_seconds += time.perf_counter() - started
        return self._cache[shapes]

    def trace(self, state: TrainState, batch: Batch) -> Any:
        """Traces the step, also from shapes alone. The trace can be lowered for any platform."""
        trace = functools.partial(self._trace, state, batch)
        if self.placement.mesh.size == 1:
            return trace(None)
        # Each device runs its own micro-batches, and the devices meet once, to sum their gradients.
        if not state.batch_stats:
            return trace(AXIS)
        from vit_jax.runtime.batch_norm import traced_with_statistics

        return traced_with_statistics(trace, state.batch_stats, AXIS)

    def _arguments(self) -> tuple[Any, ...]:
        if "constants" not in self._cache:
            self._cache["constants"] = self.placement.put_weights(self.experiment.constants)
        settings = {name: np.float32(getattr(self.optimizer.settings, name)) for name in TRACED}
        return self._cache["constants"], self.seed, settings

    def _compile(self, state: TrainState, batch: Batch) -> Any:
        try:
            traced = self.trace(state, batch)
        except (NotImplementedError, TypeError) as error:
            is_from_a_kernel = re.search("custom_(lin|vjp)", str(error))
            if not (self.placement.layers.kernels_for and is_from_a_kernel):
                raise
            say("Note: using the reference implementation: the kernels have no forward derivative.")
            plain = dataclasses.replace(self.placement.layers, kernels_for=None)
            self.placement = dataclasses.replace(self.placement, layers=plain)
            traced = self.trace(state, batch)
        compiled = traced.lower().compile(startup.compiler_options())
        startup.seal_cache()
        if jax.default_backend() == "cpu" and (memory := compiled.memory_analysis()):
            # An accelerator reports that it is full. On a CPU the system just kills the process.
            needed = memory.temp_size_in_bytes * len(self.placement.mesh.local_devices)
            if needed > psutil.virtual_memory().total:
                raise RunError(OUT_OF_MEMORY.format(cause=f"a step needs {needed >> 30} GiB"))
        return compiled

    def _trace(self, state: TrainState, batch: Batch, axis_name: str | None) -> Any:
        placement = self.placement
        sampler = self.experiment.loader.sampler
        unit = math.lcm(self.micro_batches, 2 if self._paired else 1)
        rows = math.ceil(sampler.largest_batch / unit) * unit
        # With sharded weights only the gradient is computed device by device, and not the update.
        mesh = placement.mesh if axis_name and placement.shard_parameters else None
        layers = placement.layers
        activations = self.precision
        if self.precision != "float32":
            from vit_jax.runtime.precision import for_training

            activations, layers = for_training(self.precision, layers)

        def step(state: TrainState, batch: Batch, constants: Any, seed: Any, settings: Any) -> Any:
            if state.batch_stats and not axis_name:  # The devices' padding would count in them.
                batch = jax.tree.map(lambda x: x[:rows], batch)
            with layers.applied():
                return self.function(
                    state,
                    batch,
                    jax.random.split(jax.random.key(seed))[1],
                    optimizer=self.optimizer.transformation(**settings, devices=mesh or axis_name),
                    total_steps=self.optimizer.total_steps,
                    constants=constants,
                    micro_batches=self.micro_batches,
                    batch_sizes=(sampler.smallest_batch, sampler.largest_batch),
                    precision=activations,
                    skip_unread=layers.skip_unread,
                    axis_name=axis_name,
                    mesh=mesh,
                )

        function: Any = step
        if axis_name and not mesh:
            whole = PartitionSpec()
            in_specs = (whole, PartitionSpec(AXIS), whole, whole, whole)
            function = jax.shard_map(
                step, mesh=placement.mesh, in_specs=in_specs, out_specs=whole, check_vma=False
            )
        out_shardings = (self.shardings, placement.replicated)
        jitted = jax.jit(function, donate_argnums=0, out_shardings=out_shardings)
        return jitted.trace(state, batch, *self._arguments())


def _new_state(experiment: Experiment, optimizer: Optimizer, seed: Any, inputs: Any) -> TrainState:
    key = jax.random.split(jax.random.key(seed))[0]
    variables = experiment.model.init(key, inputs)
    if experiment.helper:
        from vit_jax.training.helpers import with_helper

        variables = with_helper(experiment, jax.random.fold_in(key, 1), variables)
    return TrainState.create(
        variables,
        optimizer.transformation(),
        ema=experiment.config.train.ema_decay > 0,
        is_trainable=lambda name: optimizer.scale(name) > 0,
        task_state=experiment.objective.initial_state(),
    )


def _state_bytes(shapes: TrainState) -> int:
    """Returns the size of the state and a gradient. Refuses what a CPU's memory cannot hold."""
    size = 4 * sum(x.size for x in jax.tree.leaves((shapes, shapes.params)))
    if jax.default_backend() == "cpu" and size > psutil.virtual_memory().total:
        raise InputError(
            f"Training this model takes {size >> 30:,} GiB, which this machine does not have. "
            "Lower model.width or model.depth."
        )
    return size
