"""A job on its devices: where the state and the batches go, and the step compiled for them."""

import dataclasses
import math
import re
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import PartitionSpec

from vit_jax.data.batches import read_batches
from vit_jax.jobs.job import Batch, Job, Metrics
from vit_jax.messages import InputError, RunError, say
from vit_jax.parallel.batch_norm import noting_batch_norms
from vit_jax.parallel.placement import AXIS, OUT_OF_MEMORY, Placement, Runtime
from vit_jax.runtime import compile_cache
from vit_jax.training.optimizer import Maker, Rate, Settings, build_optimizer
from vit_jax.training.state import TrainState
from vit_jax.training.step import train_step
from vit_jax.workdir.metadata import Weights

# With the seed, these are arguments of the compiled step, so that changing them compiles nothing.
TRACED = ("learning_rate", "muon_learning_rate", "weight_decay")
MAX_STEPS = 2**31 - 1  # The step is counted in 32 bits.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The config keys of the same names, and the optimiser that they describe."""

    seed: int
    epochs: int
    accumulate: int
    ema_decay: float
    log_every: int
    checkpoint_every: int
    eval_every_epochs: int
    keep_best: bool
    patience: int
    tensorboard: bool
    runtime: Runtime
    optimizer: Maker
    settings: Settings
    schedule: Rate


class Trainer:
    """Making one compiles nothing."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self.job = self.task = job  # `train_step` calls it the task.
        self.follow(plan)
        self.steps_per_epoch = job.sampler.steps_per_epoch
        self.total_steps = job.planned_steps = plan.epochs * self.steps_per_epoch

        if self.total_steps > MAX_STEPS:
            raise InputError(
                f"That is {self.total_steps:,} steps, and the limit is {MAX_STEPS:,}. "
                "Lower train.epochs."
            )

        def create(seed: jax.Array, inputs: Any) -> TrainState:
            variables = job.init(jax.random.split(jax.random.key(seed))[0], inputs)
            return TrainState.create(job, variables, self.optimizer, plan.ema_decay > 0)

        self._create = jax.jit(create)
        self.shapes: TrainState = self._create.eval_shape(self.seed, job.init_inputs)
        weights = self.shapes.weights()
        self.parameters = sum(x.size for name, x in weights.items() if name.startswith("params/"))
        state_bytes = 4 * sum(x.size for x in jax.tree.leaves((self.shapes, self.shapes.params)))
        if jax.default_backend() == "cpu" and state_bytes > psutil.virtual_memory().total:
            raise InputError(
                f"Training {self.parameters:,} parameters takes {state_bytes >> 30:,} GiB, which "
                "this machine does not have. Lower model.width or model.depth."
            )
        self.placement = Placement.choose(plan.runtime, job.cpu_micro_batch, state_bytes)
        self.shardings = jax.tree.map(self.placement.weight_sharding, self.shapes)

        self.passes, largest = plan.accumulate, job.sampler.largest_batch
        if not self.shapes.batch_stats:  # BatchNorm sees one pass at a time, so there it matters.
            self.passes = max(self.passes, self.placement.passes_for(largest))
        self.places = self.placement.local_places(largest, self.passes, job.paired)
        self._loss_inputs, self._compile_seconds = job.loss_inputs, 0.0
        self._compiled: dict[Any, Any] = {}
        self._first_state: Any = None

    def follow(self, plan: Plan) -> None:
        """Another plan may differ in its seed and its `TRACED` rates, and needs no compiling."""
        self.plan, self.seed = plan, np.uint32(plan.seed)
        self.job.sampler = self.job.sampler.with_seed(plan.seed)
        self.optimizer = self._optimizer({})
        self._rates = {name: np.float32(getattr(plan.settings, name)) for name in TRACED}

    def _optimizer(self, rates: dict[str, Any]) -> Any:
        settings = dataclasses.replace(self.plan.settings, **rates)
        return build_optimizer(
            self.plan.optimizer, settings, self.plan.schedule, self.job.rate_scale
        )

    def rehearse(self) -> Metrics:
        """Traces a step, so that a fault in it shows before anything is compiled or written."""
        rows = self.job.sampler.largest_batch
        batch = self.job.sample_batch() | {"place": np.zeros(1, np.int32), "real": np.ones(1, bool)}
        batch = {
            n: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jax.typeof(x).dtype)
            for n, x in batch.items()
        }

        def step(state: TrainState, batch: Batch, inputs: Any) -> Any:
            key = jax.random.key(0)
            return train_step(state, batch, inputs, key, task=self.job, optimizer=self.optimizer)

        return jax.eval_shape(step, self.shapes, batch, self.job.loss_inputs)[1]

    def start(self, stored: Weights | None = None) -> TrainState:
        """A new state, or the stored one, on the devices."""
        if not self._first_state:
            self.job.prepare(self.placement)
            self._loss_inputs = self.placement.put_weights(self.job.loss_inputs)
            # It runs once, and optimising its code would take longer than all that that saves.
            hasty = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
            self._first_state = jax.jit(
                self._create, out_shardings=self.shardings, compiler_options=hasty
            )
        if stored is not None:
            return self.placement.put_weights(jax.tree.map(np.asarray, self.shapes.filled(stored)))
        return self._first_state(self.seed, self.job.init_inputs)

    def batches(self, steps: range) -> Iterator[Batch]:
        """This host reads only its own rows."""

        def read(step: int) -> Batch:
            rows = self.job.rows(step)
            batch = self.job.read(rows[self.places % len(rows)], step)
            return batch | {"place": self.places, "real": self.places < len(rows)}

        return map(self.placement.put_batch, read_batches(read, steps, streamed=self.job.streamed))

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        """The new state takes over the old one's memory, so the old one can't be used again."""
        step = self.compiled_step(state, batch)
        return step(state, batch, self._loss_inputs, (self.seed, self._rates))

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

    def traced_step(self, state: TrainState, batch: Batch) -> Any:
        """It takes shapes too, and can be lowered for a platform that is not here."""
        # With whole weights on each device, each runs its own passes and they meet once, to sum
        # gradients. With sharded weights, the compiler decides what to exchange, and when.
        if self.placement.mesh.size > 1 and not self.placement.shard_parameters:
            with noting_batch_norms() as known:
                traced = self._trace(state, batch, AXIS)
            # Only the compiler can tell how a layer of the user's own combines its statistics.
            if all(name.rpartition("/")[0] in known for name in state.batch_stats):
                return traced
        return self._trace(state, batch, None)

    def _trace(self, state: TrainState, batch: Batch, axis_name: str | None) -> Any:
        placement, unit = self.placement, math.lcm(self.passes, 2 if self.job.paired else 1)
        rows = math.ceil(self.job.sampler.largest_batch / unit) * unit

        def step(state: TrainState, batch: Batch, loss_inputs: Any, numbers: Any) -> Any:
            seed, rates = numbers
            if state.batch_stats and not axis_name:  # The devices' padding would count in them.
                batch = jax.tree.map(lambda x: x[:rows], batch)
            with placement.layers.applied():
                return train_step(
                    state,
                    batch,
                    loss_inputs,
                    jax.random.split(jax.random.key(seed))[1],
                    task=self.job,
                    optimizer=self._optimizer(rates),
                    passes=self.passes,
                    ema_decay=self.plan.ema_decay,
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
        return jitted.trace(state, batch, self._loss_inputs, (self.seed, self._rates))

    def _compile(self, state: TrainState, batch: Batch) -> Any:
        try:
            traced = self.traced_step(state, batch)
        except (NotImplementedError, TypeError) as error:
            if not self.placement.layers.fast_on or not re.search("custom_(lin|vjp)", str(error)):
                raise
            say("Note: the model runs as it reads: the fast forms have no forward derivative.")
            plain = dataclasses.replace(self.placement.layers, fast_on=None)
            self.placement = dataclasses.replace(self.placement, layers=plain)
            traced = self.traced_step(state, batch)
        compiled = traced.lower().compile()
        compile_cache.seal()
        if jax.default_backend() == "cpu" and (memory := compiled.memory_analysis()):
            # An accelerator reports that it is full. On a CPU the system just kills the process.
            needed = memory.temp_size_in_bytes * len(self.placement.mesh.local_devices)
            if needed > psutil.virtual_memory().total:
                raise RunError(OUT_OF_MEMORY.format(cause=f"a step needs {needed >> 30} GiB"))
        return compiled
