"""Everything that changes during training."""

from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from vit_jax.jobs.job import AVERAGE, TRAINING_ONLY, Job, Variables

Flat = dict[str, jax.Array]  # By collection and path: "params/block_0/attn/query/kernel".


class TrainState(flax.struct.PyTreeNode):
    step: jax.Array
    params: Flat  # What the optimiser changes.
    batch_stats: Flat  # What the forward pass changes.
    frozen: Flat  # What nothing changes.
    opt_state: optax.OptState
    ema: Flat  # A moving average of `params` and `batch_stats`, or empty.

    @classmethod
    def create(
        cls, job: Job, variables: Variables, optimizer: optax.GradientTransformation, ema: bool
    ) -> Self:
        flat = flatten_dict(variables, sep="/")
        params = {n: x for n, x in flat.items() if n.startswith("params/") and job.rate_scale(n)}
        stats = {name: value for name, value in flat.items() if name.startswith("batch_stats/")}
        moving = params | stats
        return cls(
            step=jnp.zeros((), jnp.int32),
            params=params,
            batch_stats=stats,
            frozen={name: value for name, value in flat.items() if name not in moving},
            opt_state=optimizer.init(params),
            ema=moving if ema else {},
        )

    def weights(self, *, averaged: bool = True) -> Flat:
        """The model as it is evaluated and stored: the moving average, if there is one."""
        weights = flatten_dict(self.variables(averaged=averaged), sep="/")
        return {name: x for name, x in weights.items() if not name.startswith(TRAINING_ONLY)}

    def variables(self, *, averaged: bool = True) -> Variables:
        """With those that only training uses."""
        flat = self.frozen | self.params | self.batch_stats | (self.ema if averaged else {})
        return unflatten_dict(flat, sep="/")

    def for_loss(self, params: Flat, batch_stats: Flat) -> Variables:
        """The variables of a training pass. Any moving average is one more collection."""
        variables = unflatten_dict(self.frozen | params | batch_stats, sep="/")
        return variables | ({AVERAGE: self.variables()} if self.ema else {})

    def filled(self, named: dict[str, Any]) -> Self:
        """A state of this shape, from what `named_arrays` gave."""
        return jax.tree.unflatten(jax.tree.structure(self), [named[n] for n in self.named_arrays()])

    def named_arrays(self) -> dict[str, Any]:
        """Every array by its path, in the order of `jax.tree.leaves`."""
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf
            for path, leaf in jax.tree.leaves_with_path(self)
        }
