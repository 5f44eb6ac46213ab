"""Everything that changes during training, as one pytree."""

from collections.abc import Callable
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from vit_jax.models.conventions import SOWN

Variables = dict[str, Any]  # Nested, as Flax takes them.
Flat = dict[str, jax.Array]  # By collection and path: "params/block_0/attn/query/kernel".
# Each collection holds the variables of the task's helper under this name.
HELPER = "training_only"


class TrainState(flax.struct.PyTreeNode):
    """The step's number, the model's variables and the optimiser's state."""

    step: jax.Array
    params: Flat  # The optimiser changes these.
    batch_stats: Flat  # The forward pass changes these.
    frozen: Flat  # Nothing changes these.
    opt_state: optax.OptState
    # The weights to evaluate, where those are not `params` and `batch_stats` themselves: a moving
    # average of them, or the weights that a schedule-free optimiser keeps.
    ema: Flat
    task_state: Flat = flax.struct.field(default_factory=dict)  # See `Task.initial_state`.

    @classmethod
    def create(
        cls,
        variables: Variables,
        optimizer: optax.GradientTransformation,
        *,
        ema: bool = False,
        is_trainable: Callable[[str], bool] = lambda name: True,
        task_state: Flat | None = None,
    ) -> Self:
        """Returns the state before the first step, from what `model.init` gave."""
        flat = flatten_dict({name: x for name, x in variables.items() if name not in SOWN}, sep="/")
        params = {n: x for n, x in flat.items() if n.startswith("params/") and is_trainable(n)}
        batch_stats = {name: x for name, x in flat.items() if name.startswith("batch_stats/")}
        changing = params | batch_stats
        opt_state = optimizer.init(params)
        return cls(
            step=jnp.zeros((), jnp.int32),
            params=params,
            batch_stats=batch_stats,
            frozen={name: x for name, x in flat.items() if name not in changing},
            opt_state=opt_state,
            ema=changing if ema or states_with_own_weights(opt_state) else {},
            task_state=jax.tree.map(jnp.asarray, task_state or {}),
        )

    def variables(self, *, averaged: bool = True) -> Variables:
        """Returns all the variables, with those of the task's helper."""
        flat = self.frozen | self.params | self.batch_stats
        return unflatten_dict(flat | self.ema if averaged else flat, sep="/")

    def weights(self, *, averaged: bool = True) -> Flat:
        """Returns the model as it is evaluated and stored: the moving average, if there is one."""
        weights = flatten_dict(self.variables(averaged=averaged), sep="/")
        return {name: x for name, x in weights.items() if name.split("/")[1] != HELPER}

    def named_arrays(self) -> dict[str, Any]:
        """Returns every array by its path, in the order of `jax.tree.leaves`."""
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf
            for path, leaf in jax.tree.leaves_with_path(self)
        }

    def filled(self, arrays: dict[str, Any]) -> Self:
        """Returns a state of this shape that holds these arrays. It undoes `named_arrays`."""
        leaves = [arrays[name] for name in self.named_arrays()]
        return jax.tree.unflatten(jax.tree.structure(self), leaves)


def states_with_own_weights(opt_state: optax.OptState) -> list[Any]:
    """Finds the optimiser states that know better weights to evaluate than the trained ones."""

    def has_own_weights(state: Any) -> bool:
        if isinstance(state, optax.contrib.SAMState):
            return state.cache is not None
        return isinstance(state, optax.contrib.ScheduleFreeState) or hasattr(state, "eval_params")

    return list(filter(has_own_weights, jax.tree.leaves(opt_state, is_leaf=has_own_weights)))
