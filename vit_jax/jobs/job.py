"""All that the training loop knows about what it trains."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average
from flax.traverse_util import flatten_dict

from vit_jax.data.batches import Sampler
from vit_jax.fast.unread import without_unread
from vit_jax.inference.training_pass import HELPER
from vit_jax.jobs import flops
from vit_jax.messages import InputError
from vit_jax.parallel import hosts
from vit_jax.parallel.placement import Placement
from vit_jax.workdir.metadata import Metadata, Weights

# Arrays with a row for each example. The loop adds "place", the row's number in the whole batch,
# and "real", which is False for the copies that pad a batch to fit the devices.
Batch = dict[str, Any]
Variables = dict[str, Any]  # Nested, as Flax takes them.
TRAINING_ONLY = f"params/{HELPER}/"  # These are in the state, and not in the MODEL.
AVERAGE = "training_average"  # In the step, this collection holds the variables' moving average.
FLOP_DRAWS = 8  # Where the cost depends on the values, it is the mean over so many dropout keys.
Metrics = dict[str, Average]  # Sums and counts. The mean of "loss" is what is minimised.


@dataclasses.dataclass(frozen=True)
class JobOptions:
    """The config keys of the same names."""

    seed: int
    batch_size: int
    precision: str
    repeats: int = 1
    balance_classes: bool = False
    skip_unread: bool = False
    feature_precision: str = "float32"  # `transfer.precision`
    image_sizes: tuple[int, ...] = ()


class Job(abc.ABC):
    module: nn.Module
    options: JobOptions
    sampler: Sampler
    metadata: Metadata
    splits: dict[str, Any]
    description: str  # Of the data, for people.
    cpu_micro_batch: int
    unit = "images"
    streamed = False  # Whether `read` is slow enough to need threads.
    paired = False  # Whether neighbours in a batch must be on one device.
    whole_batch = False  # Whether `metrics` must be given the outputs of every pass and device.
    starts_trained = False  # Whether the first weights are worth a score.
    planned_steps = 1  # The run's length as it was first planned, for what changes over a run.
    loading_seconds = 0.0  # Spent on the training examples before the first step.

    # Arrays reach compiled code as arguments. As constants they would be compiled into it.
    init_inputs: Any = None  # For `init`: sample pictures, or pretrained weights.
    loss_inputs: Any = None  # For `loss`: a teacher's weights.

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any) -> Variables: ...

    def rate_scale(self, name: str) -> float:
        """This parameter's learning rate, as a multiple of the config's. 0 freezes it."""
        return 1.0

    def prepare(self, placement: Placement) -> None:  # noqa: B027
        """Work that needs the devices, done once before the first step."""

    def rows(self, step: int) -> np.ndarray:
        """Which training examples make up this step's batch."""
        return self.sampler.rows(step)

    @abc.abstractmethod
    def read(self, rows: np.ndarray, step: int) -> Batch: ...

    def sample_batch(self) -> Batch:
        """Two examples, for checks that come before `prepare`."""
        return self.read(self.rows(0)[[0, 0]], 0)

    def augment(self, key: jax.Array, batch: Batch) -> Batch:
        return batch

    @abc.abstractmethod
    def call(self, model: Any, inputs: Any, batch: Batch) -> Any:
        """The outputs of the model, which has its weights, in training."""

    @abc.abstractmethod
    def metrics(self, outputs: Any, batch: Batch) -> Metrics: ...

    @abc.abstractmethod
    def evaluate(self, variables: Variables, *, last: bool) -> dict[str, float]:
        """Scores named SPLIT_SCORE, and SPLIT_examples. `last` is True at the run's end."""

    def companions(self, variables: Variables) -> dict[str, Weights]:
        """Arrays that go with the finished model, by their file's name."""
        return {}

    def forward(
        self, variables: Variables, inputs: Any, batch: Batch, key: jax.Array
    ) -> tuple[Any, dict[str, jax.Array], Variables]:
        """The outputs; each example's share of the losses that layers sow; the new statistics."""

        def cast(tree: Variables) -> Variables:
            return tree | {"params": in_precision(tree["params"], self.options.precision)}

        def compute() -> Any:
            own = cast(variables)
            more = {"average": self.module.bind(cast(own.pop(AVERAGE)))} if AVERAGE in own else {}
            outputs, sown = self.module.apply(
                own,
                method=lambda model: self.call(model, inputs, batch | more),
                # Flax draws from "params" for any stream that it is not given.
                rngs={"dropout": key, "params": jax.random.fold_in(key, 1)},
                mutable=["batch_stats", "outputs", "losses"],
            )
            updated = {name: sown[name] for name in sown if name == "batch_stats"}
            losses = _for_each_example(sown.get("losses", {}), len(batch["real"]))
            return in_precision(outputs, "float32"), losses, updated

        run: Callable[..., Any] = without_unread if self.options.skip_unread else lambda f: f()
        return run(compute)

    def loss(
        self, variables: Variables, inputs: Any, batch: Batch, key: jax.Array
    ) -> tuple[Metrics, Variables]:
        """The batch's metrics, and the collections that the forward pass updated."""
        outputs, losses, updated = self.forward(variables, inputs, batch, key)
        return self.with_losses(self.metrics(outputs, batch), losses, batch), updated

    def step_flops(
        self, state: Any, batch: Batch, values: Callable[[], Batch] | None = None
    ) -> float:
        """What the loss and its gradient need for one example, with every token of the model.

        `batch` may be shapes alone, if `values` gives the arrays for a model that needs them.
        """
        plain = copy.copy(self)
        plain.options = dataclasses.replace(self.options, skip_unread=False)

        def gradients(state: Any, inputs: Any, batch: Batch, key: jax.Array) -> Any:
            def loss(params: Any) -> Any:
                variables = state.for_loss(params, state.batch_stats)
                metrics, updated = plain.loss(variables, inputs, batch, key)
                return metrics["loss"].total, updated

            return jax.value_and_grad(loss, has_aux=True)(state.params)

        inputs, rows = (state, self.loss_inputs, batch), len(batch["real"])
        shapes = tuple(x.shape for x in jax.tree.leaves(batch))
        if shapes not in self._traces:
            self._traces[shapes] = flops.needed(
                jax.make_jaxpr(gradients)(*inputs, jax.random.key(0))
            )
        if not flops.depends_on_values(traced := self._traces[shapes]):
            return flops.product_flops(traced) / rows
        inputs = (state, self.loss_inputs, values() if values else batch)
        arrays = [
            hosts.to_host(x) if isinstance(x, jax.Array) else x for x in jax.tree.leaves(inputs)
        ]
        keys = map(jax.random.key, range(FLOP_DRAWS))
        return float(np.mean([flops.measured_flops(traced, [*arrays, k])[1] for k in keys])) / rows

    @functools.cached_property
    def _traces(self) -> dict[Any, Any]:
        return {}

    @abc.abstractmethod
    def training_flops(self, state: Any, steps: int) -> float:
        """Of the first so many steps."""

    def with_losses(self, metrics: Metrics, losses: dict[str, jax.Array], batch: Batch) -> Metrics:
        """Each sown loss is logged, and its mean is added to the mean that is minimised."""
        for name, values in losses.items():
            sown, loss = Average.from_model_output(values, batch["real"]), metrics["loss"]
            added = sown.total * loss.count / jnp.maximum(sown.count, 1)
            metrics = metrics | {name: sown, "loss": loss.replace(total=loss.total + added)}
        return metrics


def _for_each_example(sown: Any, examples: int) -> dict[str, jax.Array]:
    """Losses of one name are summed over the layers. A single number counts for every example."""
    losses: dict[str, Any] = {}
    for (*_, name), values in flatten_dict(sown).items():
        name = name if name.endswith("_loss") else f"{name}_loss"
        for value in map(jnp.asarray, jax.tree.leaves(values)):
            if value.shape not in ((), (examples,)):
                raise InputError(
                    f"The sown {name} has the shape {value.shape}. Sow one number, or one for each "
                    f"of the {examples} examples. What nn.scan or nn.vmap stacks, sum first."
                )
            losses[name] = losses.get(name, jnp.zeros(examples)) + value.astype(jnp.float32)
    return losses


def in_precision(tree: Any, precision: str) -> Any:
    """Flax layers compute in the type of their inputs and weights, so one cast sets all of them.

    Norms and the softmax still work in float32, and the gradient comes back through the cast.
    """
    return jax.tree.map(
        lambda x: x.astype(precision) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )
