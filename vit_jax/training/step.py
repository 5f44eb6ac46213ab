"""One update, as a pure function. It runs under `jax.jit`, `jax.shard_map` and `jax.pmap`.

state = TrainState.create(model.init(key, images, train=False), optimizer)
batch = {"images": images, "targets": task.targets(labels)}
state, metrics = train_step(state, batch, key, model=model, task=task, optimizer=optimizer)
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, PartitionSpec

from vit_jax.data.loader import Batch
from vit_jax.messages import InputError
from vit_jax.models.backbone import SOWN
from vit_jax.runtime.batch_norm import masked_batch_norm
from vit_jax.runtime.kernels.unread import without_unread
from vit_jax.runtime.placement import join_micro_batches, split_micro_batches
from vit_jax.tasks.task import Metrics, Task

Variables = dict[str, Any]  # Nested, as Flax takes them.
Flat = dict[str, jax.Array]  # By collection and path: "params/block_0/attn/query/kernel".
HELPER = "training_only"  # Each collection holds the task's helper's variables under this name.
NORMS = ("grad_norm", "update_norm")  # Of all parameters together. The first is before clipping.


class TrainState(flax.struct.PyTreeNode):
    """Everything that changes during training."""

    step: jax.Array
    params: Flat  # What the optimiser changes.
    batch_stats: Flat  # What the forward pass changes.
    frozen: Flat  # What nothing changes.
    opt_state: optax.OptState
    # The weights to evaluate, unless they are `params` and `batch_stats`: a moving average of
    # those, or what an optimiser such as a schedule-free one says.
    ema: Flat
    task_state: Flat = flax.struct.field(default_factory=dict)  # See `Task.initial_state`.

    @classmethod
    def create(
        cls,
        variables: Variables,
        optimizer: optax.GradientTransformation,
        *,
        ema: bool = False,
        is_trainable: Callable[[str], Any] = lambda name: True,
        task_state: Flat | None = None,
    ) -> Self:
        flat = flatten_dict({n: x for n, x in variables.items() if n not in SOWN}, sep="/")
        params = {n: x for n, x in flat.items() if n.startswith("params/") and is_trainable(n)}
        stats = {name: value for name, value in flat.items() if name.startswith("batch_stats/")}
        moving, opt_state = params | stats, optimizer.init(params)
        return cls(
            step=jnp.zeros((), jnp.int32),
            params=params,
            batch_stats=stats,
            frozen={name: value for name, value in flat.items() if name not in moving},
            opt_state=opt_state,
            ema=moving if ema or keepers(opt_state) else {},
            task_state=jax.tree.map(jnp.asarray, task_state or {}),
        )

    def weights(self, *, averaged: bool = True) -> Flat:
        """The model as it is evaluated and stored: the moving average, if there is one."""
        weights = flatten_dict(self.variables(averaged=averaged), sep="/")
        return {name: x for name, x in weights.items() if name.split("/")[1] != HELPER}

    def variables(self, *, averaged: bool = True) -> Variables:
        """With those that only training uses."""
        flat = self.frozen | self.params | self.batch_stats | (self.ema if averaged else {})
        return unflatten_dict(flat, sep="/")

    def filled(self, named: dict[str, Any]) -> Self:
        """A state of this shape, from what `named_arrays` gave."""
        return jax.tree.unflatten(jax.tree.structure(self), [named[n] for n in self.named_arrays()])

    def named_arrays(self) -> dict[str, Any]:
        """Every array by its path, in the order of `jax.tree.leaves`."""
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf
            for path, leaf in jax.tree.leaves_with_path(self)
        }


def train_step(
    state: TrainState,
    batch: Batch,
    key: jax.Array,
    *,
    model: nn.Module,
    task: Task,
    optimizer: optax.GradientTransformation,
    augment: Callable[[jax.Array, Batch], Batch] | None = None,
    micro_batches: int = 1,
    ema_decay: float = 0.0,
    axis_name: str | None = None,
    mesh: Mesh | None = None,
    constants: Any = None,
    **options: Any,
) -> tuple[TrainState, Metrics]:
    """Gives the next state, and the batch's metrics. `options` are the fields of `Loss`.

    Losses are summed, and divided by their count only at the end. So the update is the same however
    the batch is split into devices and micro-batches, and padding counts for nothing. With an
    `axis_name`, `batch` is one device's part of it. Give `shard_map` `check_vma=False`.
    With a `mesh` as well, `batch` is the whole, and the state may be sharded over that axis.
    """
    if ema_decay and not state.ema:
        raise InputError("ema_decay needs a state from TrainState.create(..., ema=True).")
    if len(batch["targets"]) % micro_batches:
        raise InputError(f"micro_batches={micro_batches} must divide the batch. Pad it.")

    def summed(batch: Batch, state: TrainState, key: jax.Array, constants: Any) -> Any:
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        if axis_name:
            dropout_key = jax.random.fold_in(dropout_key, jax.lax.axis_index(axis_name))
        mask = batch.get("example_mask", jnp.ones(len(batch["targets"]), bool))  # Not padding.
        loss = Loss(model, task, state, axis_name, constants=constants, **options)
        batch = augment(augment_key, batch | loss.context) if augment else batch
        batch = {n: x for n, x in batch.items() if n not in loss.context} | {"example_mask": mask}

        gradients = _whole_batch_gradients if task.whole_batch else _gradients
        parts, keys = (
            split_micro_batches(batch, micro_batches),
            jax.random.split(dropout_key, micro_batches),
        )
        grads, metrics, batch_stats = gradients(loss, parts, keys)
        if axis_name:
            grads, metrics = jax.lax.psum((grads, metrics), axis_name)
            batch_stats = jax.tree.map(lambda x: _agreed(x, axis_name), batch_stats)
        return grads, metrics, batch_stats

    def mean_gradients(params: Flat) -> tuple[Flat, Metrics, Flat]:
        run = _on_each_device(summed, mesh, axis_name) if mesh else summed
        grads, metrics, batch_stats = run(batch, state.replace(params=params), key, constants)
        return optax.tree.scale(1 / metrics["loss"].count, grads), metrics, batch_stats

    grads, metrics, batch_stats = mean_gradients(state.params)
    # An optimiser such as SAM asks for this batch's gradient at other weights too.
    updates, opt_state = optax.with_extra_args_support(optimizer).update(
        grads, state.opt_state, state.params, grad_fn=lambda params, *_: mean_gradients(params)[0]
    )
    params: Any = optax.apply_updates(state.params, updates)
    after = state.replace(
        step=state.step + 1, params=params, batch_stats=batch_stats, opt_state=opt_state
    )
    if state.ema:
        # The decay starts low, or a short run's average would be mostly the random first weights.
        decay = jnp.minimum(ema_decay, (1 + state.step) / (10 + state.step))
        latest = eval_params(opt_state, params) | batch_stats
        after = after.replace(ema=optax.incremental_update(latest, state.ema, 1 - decay))
    if old := state.task_state:
        means = {n: x.total / x.count for n, x in metrics.items()}
        new = task.next_state(old, means)
        after = after.replace(task_state=optax.tree.cast_like(new, old))

    metrics = {name: x for name, x in metrics.items() if name not in state.task_state}
    norms = zip(NORMS, map(optax.tree.norm, (grads, updates)), strict=True)
    return after, metrics | {name: Average(x, jnp.ones(())) for name, x in norms}


def keepers(opt_state: optax.OptState) -> list[Any]:
    """Finds the optimisers' states that know better weights to evaluate than the trained ones."""

    def is_keeper(x: Any) -> bool:
        alternates = isinstance(x, optax.contrib.SAMState) and x.cache is not None
        return (
            isinstance(x, optax.contrib.ScheduleFreeState)
            or alternates
            or hasattr(x, "eval_params")
        )

    return list(filter(is_keeper, jax.tree.leaves(opt_state, is_leaf=is_keeper)))


def eval_params(opt_state: optax.OptState, params: Flat) -> Flat:
    for x in keepers(opt_state):
        if isinstance(x, optax.contrib.ScheduleFreeState):
            z = {name: z for name, z in x.z.items() if not isinstance(z, optax.MaskedNode)}
            own = {name: params[name] for name in z}
            params = params | optax.contrib.schedule_free_eval_params(x._replace(z=z), own)
        elif isinstance(x, optax.contrib.SAMState):  # Every other step leaves them perturbed.
            params = optax.tree.where(x.steps_since_sync == 0, params, x.cache)
        else:
            params = x.eval_params(params)
    return params


@dataclasses.dataclass(frozen=True)
class Loss:
    """The task's loss on a micro-batch, as a function of the parameters."""

    model: nn.Module
    task: Task
    state: TrainState
    axis_name: str | None = None
    helper: nn.Module | None = None  # The task's layers that only training needs.
    constants: Any = None  # Arrays for the task, such as a teacher's weights.
    precision: str = "float32"
    skip_unread: bool = False  # See `runtime/kernels/unread.py`.
    batch_sizes: tuple[int, int] | None = None  # The two sizes that a padded batch may really have.
    total_steps: int = 1

    @property
    def context(self) -> Batch:
        """What a task's `views`, `forward` and `metrics` get beside the examples."""
        step = self.state.step
        return {"step": step, "progress": step / self.total_steps, "state": self.state.task_state}

    def forward(
        self, params: Flat, batch_stats: Flat, batch: Batch, key: jax.Array
    ) -> tuple[Any, dict[str, Flat], Flat]:
        """The task's outputs, the values that layers sowed, and the new batch statistics."""
        variables = self._cast(unflatten_dict(self.state.frozen | params | batch_stats, sep="/"))

        def through_the_task(model: nn.Module) -> Any:
            given = {
                n: x.astype(self.precision) if n.endswith("images") else x for n, x in batch.items()
            }
            average = model
            if self.state.ema:  # It may normalise by this batch. Those statistics are not kept.
                average = self.model.bind(self._cast(self.state.variables()), mutable="batch_stats")
            given |= self.context | {"constants": self.constants, "average": average}
            if self.helper:
                given |= bound_helpers(self.helper, model, average)
            return self.task.forward(model, given)

        def run() -> tuple[Any, dict[str, Flat], Flat]:
            outputs, sown = self.model.apply(
                variables,
                method=through_the_task,
                # Flax draws from "params" for any stream that it is not given.
                rngs={"dropout": key, "params": jax.random.fold_in(key, 1)},
                mutable=["batch_stats", "outputs", "losses", "logs"],
            )
            examples = len(batch["example_mask"])
            values = {
                "losses": _for_each_example(sown.get("losses", {}), examples),
                "logs": _logged(sown.get("logs", {}), examples),
            }
            stats = flatten_dict({"batch_stats": sown.get("batch_stats", {})}, sep="/")
            return in_precision(outputs, "float32"), values, stats

        with masked_batch_norm(batch["example_mask"], self.axis_name):
            return without_unread(run) if self.skip_unread else run()

    def metrics(self, outputs: Any, values: dict[str, Flat], batch: Batch) -> Metrics:
        """Each sown loss is logged, and its mean is added to the mean that is minimised."""
        metrics, mask = self.task.metrics(outputs, batch | self.context), batch["example_mask"]
        for name, each in values["logs"].items():
            if name in (*metrics, *values["losses"], *NORMS):
                raise InputError(f"A layer logs {name}, which is logged already. Rename it.")
            metrics = metrics | {name: Average.from_model_output(each, mask)}
        for name, each in values["losses"].items():
            sown, loss = Average.from_model_output(each, mask), metrics["loss"]
            added = sown.total * loss.count / jnp.maximum(sown.count, 1)
            metrics = metrics | {name: sown, "loss": loss.replace(total=loss.total + added)}
        return metrics

    def total(self, params: Flat, batch_stats: Flat, batch: Batch, key: jax.Array) -> Any:
        """The summed loss, beside the metrics and the new batch statistics."""
        outputs, sown, batch_stats = self.forward(params, batch_stats, batch, key)
        metrics = self.metrics(outputs, sown, batch)
        return metrics["loss"].total, (metrics, batch_stats)

    def _cast(self, variables: Variables) -> Variables:
        return variables | {"params": in_precision(variables["params"], self.precision)}


def bound_helpers(helper: nn.Module, model: Any, average: Any) -> dict[str, nn.Module]:
    """Makes the helper a layer of each bound model, with its variables, randomness and sowing."""
    own = helper.clone(parent=model.scope.push(HELPER))
    averaged = own if average is model else helper.clone(parent=average.scope.push(HELPER))
    return {"helper": own, "average_helper": averaged}


def _gradients(loss: Loss, parts: Batch, keys: jax.Array) -> tuple[Flat, Metrics, Flat]:
    """Sums this device's gradients and metrics over its micro-batches, and gives new statistics."""
    state = loss.state

    def accumulate(carry: tuple[Flat, Flat], each: Any) -> tuple[tuple[Flat, Flat], Metrics]:
        total, stats = carry
        grads, (metrics, stats) = jax.grad(loss.total, has_aux=True)(state.params, stats, *each)
        return (optax.tree.add(total, grads), stats), metrics

    zeros = optax.tree.zeros_like(state.params)
    (grads, stats), metrics = jax.lax.scan(accumulate, (zeros, state.batch_stats), (parts, keys))
    return grads, jax.tree.map(lambda x: x.sum(axis=0), metrics), stats


def _whole_batch_gradients(loss: Loss, parts: Batch, keys: jax.Array) -> tuple[Flat, Metrics, Flat]:
    """The same for a loss that compares examples, and so must see those of every device.

    The micro-batches keep only their outputs, and are computed again for the gradient (Gao et al.
    2021, arXiv:2101.06983). So the memory is that of one, at the price of one more forward pass.
    """

    def total(params: Flat) -> tuple[jax.Array, tuple[Metrics, Flat]]:
        def micro_batch(stats: Flat, each: Any) -> tuple[Flat, Any]:
            part, key = each
            outputs, sown, stats = loss.forward(params, stats, part, key)
            return stats, (
                outputs,
                sown,
                {name: part[name] for name in ("targets", "example_mask")},
            )

        again = jax.checkpoint(micro_batch, prevent_cse=False) if len(keys) > 1 else micro_batch
        stats, rows = jax.lax.scan(again, loss.state.batch_stats, (parts, keys))
        rows = join_micro_batches(rows)
        if not loss.axis_name:
            metrics = _without_padding(loss, rows)
        else:  # Every device gets the same loss, so only the first one's counts.
            metrics = _without_padding(loss, jax.lax.all_gather(rows, loss.axis_name, tiled=True))
            is_first = jax.lax.axis_index(loss.axis_name) == 0
            metrics = jax.tree.map(lambda x: x * is_first, metrics)
        return metrics["loss"].total, (metrics, stats)

    grads, (metrics, stats) = jax.grad(total, has_aux=True)(loss.state.params)
    return grads, metrics, stats


def _without_padding(loss: Loss, rows: Any) -> Metrics:
    """Computes the metrics on the examples before the padding. Batches have at most two sizes."""

    def of_first(count: int) -> Metrics:
        return loss.metrics(*jax.tree.map(lambda x: x[:count], rows))

    mask = rows[2]["example_mask"]
    small, large = loss.batch_sizes or (len(mask), len(mask))
    if small == large:
        return of_first(large)
    return jax.lax.cond(mask.sum() == large, lambda: of_first(large), lambda: of_first(small))


def _on_each_device(function: Callable[..., Any], mesh: Mesh, axis_name: str | None) -> Any:
    """Gives each device its part of the batch and whole weights, which are gathered only once.

    Left to itself, the compiler may keep the weights sharded and exchange activations instead.
    """
    whole = PartitionSpec()
    specs = (PartitionSpec(axis_name), whole, whole, whole)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)


def _agreed(statistic: jax.Array, axis_name: str) -> jax.Array:
    """Makes a statistic the same on all devices. Other layers' than BatchNorm would drift apart."""
    inexact = jnp.issubdtype(statistic.dtype, jnp.inexact)
    return (jax.lax.pmean if inexact else jax.lax.pmax)(statistic, axis_name)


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


def _logged(sown: Any, examples: int) -> dict[str, jax.Array]:
    """Values of one name are averaged over the layers, and over all axes but the examples'."""
    layers: dict[str, list[jax.Array]] = {}
    for (*_, name), values in flatten_dict(sown).items():
        for value in (jnp.asarray(x, jnp.float32) for x in jax.tree.leaves(values)):
            rows = value.reshape(examples if value.shape[:1] == (examples,) else 1, -1)
            layers.setdefault(name, []).append(jnp.broadcast_to(rows.mean(axis=1), examples))
    return {name: jax.lax.stop_gradient(jnp.stack(x).mean(0)) for name, x in layers.items()}


def in_precision(tree: Any, precision: str) -> Any:
    """Flax layers compute in the type of their inputs and weights, so one cast sets all of them.

    Norms and the softmax still work in float32, and the gradient comes back through the cast.
    """
    return jax.tree.map(
        lambda x: x.astype(precision) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )
