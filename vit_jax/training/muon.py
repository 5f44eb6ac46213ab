"""Muon (Jordan et al. 2024): momentum whose matrices are made orthogonal before they are applied.

A gradient matrix is dominated by a few directions. Setting all its singular values near 1 lets the
rare directions learn as fast as the common ones.

`optax.contrib.muon` repeats that work on every device, where on a CPU it takes a large part of a
small model's step. Here the devices divide the matrices among them.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.training.optimizer import Schedule, Settings, adamw, is_plain_matrix
from vit_jax.training.state import Flat

NEWTON_SCHULZ_STEPS = 5


def muon_with_adamw(settings: Settings, fraction: Schedule) -> optax.GradientTransformation:
    """Returns Muon for the matrices inside a model, and AdamW for every other parameter."""

    def labels(params: Any) -> dict[str, str]:
        return {name: "muon" if hidden else "adamw" for name, hidden in is_hidden(params).items()}

    for_matrices = muon(
        lambda step: settings.muon_learning_rate * fraction(step),
        settings.momentum,
        settings.weight_decay,
        settings.momentum_dtype,
        settings.devices,
    )
    return optax.partition({"muon": for_matrices, "adamw": adamw(settings, fraction)}, labels)


def is_hidden(params: Flat) -> dict[str, bool]:
    """Says which parameters are inner matrices or convolutions, and so neither heads nor tables."""
    return {
        name: (name.endswith("/kernel") or is_plain_matrix(name, x))
        and not re.search(r"head/\w+$", name)
        for name, x in params.items()
    }


def muon(
    learning_rate: Callable[[Any], Any],
    momentum: float,
    weight_decay: float,
    dtype: str = "float32",
    devices: Mesh | str | None = None,
) -> optax.GradientTransformation:
    """`devices` is the mesh that the state is sharded over, or the axis that the step runs on."""
    mesh = devices if isinstance(devices, Mesh) else None
    axis_name = devices if isinstance(devices, str) else None

    def orthogonalize(updates: Any, _: Any) -> Any:
        if mesh:  # Products of sharded matrices would each need an exchange.
            updates = jax.lax.with_sharding_constraint(
                updates, NamedSharding(mesh, PartitionSpec())
            )
        kernels, structure = jax.tree.flatten(updates)
        return jax.tree.unflatten(structure, orthogonalize_kernels(kernels, axis_name))

    return optax.chain(
        optax.trace(momentum, nesterov=True, accumulator_dtype=dtype),
        optax.stateless(orthogonalize),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def orthogonalize_kernels(kernels: list[jax.Array], axis_name: str | None) -> list[jax.Array]:
    """Each kernel counts as a matrix [inputs, outputs]. Those of one shape are done as a stack."""
    matrices = [kernel.reshape(-1, kernel.shape[-1]) for kernel in kernels]
    tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
    wide = [matrix.T if flip else matrix for matrix, flip in zip(matrices, tall, strict=True)]
    groups = defaultdict(list)
    for index, matrix in enumerate(wide):
        groups[matrix.shape].append(index)
    for indices in groups.values():
        stack = _shared_out(jnp.stack([wide[index] for index in indices]), axis_name)
        for position, index in enumerate(indices):
            wide[index] = stack[position]
    updates = []
    for matrix, was_tall, kernel in zip(wide, tall, kernels, strict=True):
        # The gain gives every output the same size of update, whatever the layer's shape.
        gain = (matrix.shape[1] / len(matrix)) ** 0.5
        update = matrix.T if was_tall else matrix * gain
        updates.append(update.reshape(kernel.shape))
    return updates


def _shared_out(stack: jax.Array, axis_name: str | None) -> jax.Array:
    """Has each device orthogonalise some of the matrices, and gives every device all of them."""
    if not axis_name or len(stack) == 1:
        return newton_schulz(stack)
    each = math.ceil(len(stack) / jax.lax.axis_size(axis_name))
    mine = jnp.take(stack, jax.lax.axis_index(axis_name) * each + jnp.arange(each), 0, mode="clip")
    return jax.lax.all_gather(newton_schulz(mine), axis_name, tiled=True)


def newton_schulz(x: jax.Array) -> jax.Array:
    """Pushes the singular values of [matrices, rows, columns] towards 1, with products alone."""
    a, b, c = 3.4445, -4.7750, 2.0315  # Chosen by Muon's authors for the steepest start.

    def improve(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    x = x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8)
    return jax.lax.fori_loop(0, NEWTON_SCHULZ_STEPS, improve, x)
