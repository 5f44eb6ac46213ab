"""Joins a model and a task for one step: what the task is given, and what becomes of its loss."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from vit_jax.data.loader import Batch
from vit_jax.runtime.kernels.unread import without_unread
from vit_jax.tasks.task import Metrics, Task
from vit_jax.training.state import Flat, TrainState, Variables

NORMS = ("grad_norm", "update_norm")  # Of all parameters together. The first is before clipping.


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The keywords that `train_step` takes beside the model, the task and the optimiser."""

    augment: Callable[[jax.Array, Batch], Batch] | None = None  # From pixels to the model's inputs.
    micro_batches: int = 1  # The number of parts that the batch is cut into, to save memory.
    precision: str = "float32"  # The activations' type: float32 or bfloat16.
    ema_decay: float = 0.0  # The decay of the weights' moving average. 0: no average.
    # With an axis name, the batch is one device's part. Give `shard_map` `check_vma=False`.
    axis_name: str | None = None
    mesh: Mesh | None = None  # With a mesh too, the batch is whole and the state may be sharded.
    helper: nn.Module | None = None  # See `Task.helper`.
    constants: Any = None  # Arrays that the task needs, and that nothing trains.
    skip_unread: bool = False  # See `runtime/kernels/unread.py`.
    batch_sizes: tuple[int, int] | None = None  # The two sizes that a padded batch may really have.
    total_steps: int = 1


class MicroBatch(NamedTuple):
    examples: Batch
    key: jax.Array  # For dropout.
    batch_stats: Flat  # As the micro-batch before left them.


class Outputs(NamedTuple):
    values: Any  # What the task's `forward` returned, such as logits.
    sown: dict[str, Flat]  # The losses and logs that layers added, with a value for each example.
    examples: Batch
    batch_stats: Flat


class Report(NamedTuple):
    metrics: Metrics
    batch_stats: Flat


@dataclasses.dataclass(frozen=True)
class Objective:
    model: nn.Module
    task: Task
    state: TrainState
    options: StepOptions

    @property
    def context(self) -> Batch:
        """What a task's `views`, `forward` and `metrics` get beside the examples."""
        step = self.state.step
        progress = step / self.options.total_steps
        return {"step": step, "progress": progress, "state": self.state.task_state}

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        """Returns the model's inputs, with an `example_mask` that is False for padding."""
        mask = batch.get("example_mask", jnp.ones(len(batch["targets"]), bool))
        if self.options.augment:
            batch = self.options.augment(key, batch | self.context)
        examples = {name: x for name, x in batch.items() if name not in self.context}
        return examples | {"example_mask": mask}

    def forward(self, params: Flat, micro_batch: MicroBatch) -> Outputs:
        """Runs the task's forward pass on the model with these parameters."""
        examples, key, batch_stats = micro_batch
        variables = unflatten_dict(self.state.frozen | params | batch_stats, sep="/")

        def run() -> tuple[Any, dict[str, Flat], Flat]:
            values, changed = self.model.apply(
                self._in_precision(variables),
                method=lambda model: self.task.forward(model, self._task_inputs(model, examples)),
                # Flax draws from "params" for any stream of random numbers that it is not given.
                rngs={"dropout": key, "params": jax.random.fold_in(key, 1)},
                mutable=["batch_stats", "outputs", "losses", "logs"],
            )
            sown = {}
            if changed.get("losses") or changed.get("logs"):
                from vit_jax.training.sown import for_each_example

                sown = for_each_example(changed, len(examples["example_mask"]))
            new_stats = flatten_dict({"batch_stats": changed.get("batch_stats", {})}, sep="/")
            return in_precision(values, "float32"), sown, new_stats

        with self._batch_norm_without_padding(examples["example_mask"]):
            values, sown, new_stats = without_unread(run) if self.options.skip_unread else run()
        return Outputs(values, sown, examples, new_stats)

    def report(self, outputs: Outputs) -> Report:
        """Computes the task's loss and its other metrics, each as a total and a count."""
        metrics = self.task.metrics(outputs.values, outputs.examples | self.context)
        if outputs.sown:
            from vit_jax.training.sown import with_sown

            metrics = with_sown(metrics, outputs.sown, outputs.examples["example_mask"], NORMS)
        return Report(metrics, outputs.batch_stats)

    def next_state(self, params: Flat, opt_state: optax.OptState, report: Report) -> TrainState:
        """Returns the state that holds the updated parameters."""
        state = self.state.replace(
            step=self.state.step + 1,
            params=params,
            opt_state=opt_state,
            batch_stats=report.batch_stats,
        )
        if state.ema:
            from vit_jax.training.averaging import next_average

            state = state.replace(ema=next_average(state, self.options.ema_decay))
        if state.task_state:
            means = {name: x.total / x.count for name, x in report.metrics.items()}
            task_state = self.task.next_state(state.task_state, means)
            state = state.replace(task_state=optax.tree.cast_like(task_state, state.task_state))
        return state

    def logged_metrics(self, report: Report, grads: Flat, updates: Any) -> Metrics:
        """Returns the task's metrics, beside the sizes of the gradient and of the update."""
        metrics = {n: x for n, x in report.metrics.items() if n not in self.state.task_state}
        for name, tree in zip(NORMS, (grads, updates), strict=True):
            metrics[name] = Average(optax.tree.norm(tree), jnp.ones(()))
        return metrics

    def _task_inputs(self, model: nn.Module, examples: Batch) -> Batch:
        """Returns the `batch` that `Task.forward` documents."""
        average = model
        if self.state.ema:  # The average may normalise by this batch. Those statistics are dropped.
            variables = self._in_precision(self.state.variables())
            average = self.model.bind(variables, mutable="batch_stats")
        batch = examples | self.context | {"constants": self.options.constants, "average": average}
        for name in filter(lambda name: name.endswith("images"), examples):
            batch[name] = examples[name].astype(self.options.precision)
        if self.options.helper:
            from vit_jax.training.helpers import bound_helpers

            batch |= bound_helpers(self.options.helper, model, average)
        return batch

    def _in_precision(self, variables: Variables) -> Variables:
        return variables | {"params": in_precision(variables["params"], self.options.precision)}

    def _batch_norm_without_padding(self, example_mask: jax.Array) -> Any:
        if not self.state.batch_stats:
            return contextlib.nullcontext()
        from vit_jax.runtime.batch_norm import masked_batch_norm

        return masked_batch_norm(example_mask, self.options.axis_name)


def in_precision(tree: Any, precision: str) -> Any:
    """Casts the floats of a tree. Flax layers compute in the type of their inputs and weights.

    Norms and the softmax still work in float32, and the gradient comes back through the cast.
    """
    return jax.tree.map(
        lambda x: x.astype(precision) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )
