"""Starting values that give a model a head start. They change no layer and no parameter count.

Each function takes parameters as Flax drew them, by their "block_0/attn/query/kernel" names, and
returns the ones that it replaces.
"""

import re

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.models.positions import grid_sinusoids

Params = dict[str, Array]


def _named(params: Params, path: str) -> list[str]:
    """Returns the names of the parameters that have this path within a layer, at any depth."""
    parts = path.split("/")
    return [name for name in params if name.split("/")[-len(parts) :] == parts]


def xavier_blocks(params: Params, key: Array) -> Params:
    """The blocks' matrices are uniform, with a variance of 2 / (inputs + outputs) (Glorot 2010)."""
    names = [name for name in params if re.fullmatch(r"block_\d+/.*/kernel", name)]
    draw = jax.nn.initializers.xavier_uniform()
    return {x: draw(jax.random.fold_in(key, n), params[x].shape) for n, x in enumerate(names)}


def zero_head(params: Params) -> Params:
    """Every class starts out equally probable, for every image."""
    return {name: jnp.zeros_like(params[name]) for name in params if name.startswith("head/")}


def sincos_positions(params: Params, grid: tuple[int, int]) -> Params:
    """Positions start out alike for neighbouring patches. They are still learned from there."""
    positions = params["positions"]
    table = grid_sinusoids(*grid, positions.shape[-1])
    return {"positions": positions.at[0, -len(table) :].set(table)}


def mimetic_attention(params: Params) -> Params:
    """Attention starts as it looks in trained ViTs (Trockman and Kolter 2023, arXiv:2305.09828).

    In those, Wq Wk^T is near a multiple of the identity and Wv Wo near a negative one. The paper
    factors such matrices by SVD; a random matrix times its own transpose has the same form. With
    sin-cos positions, each patch then starts by attending to its neighbours.
    """
    changed = {}
    for name in _named(params, "attn/query/kernel"):
        attn = name.removesuffix("/query/kernel")
        others = [params.get(f"{attn}/{layer}/kernel") for layer in ("key", "value", "out")]
        if all(x is not None and x.shape == params[name].shape for x in others):
            changed[f"{attn}/key/kernel"] = params[name]
            changed[f"{attn}/out/kernel"] = -0.4 * params[f"{attn}/value/kernel"].T
    return changed


def zero_branches(params: Params) -> Params:
    """The last layer of each residual branch starts at zero, so every block starts as x -> x."""
    last_layers = _named(params, "attn/out/kernel") + _named(params, "mlp/project/kernel")
    return {name: jnp.zeros_like(params[name]) for name in last_layers}


def identity_convolutions(params: Params) -> Params:
    """A stem's first filters start by copying their input (Jordan 2024, arXiv:2404.00498)."""
    changed = {}
    for name in _named(params, "conv/kernel"):
        kernel = params[name]  # [3, 3, inputs, outputs]
        copied = min(kernel.shape[2:])
        identity = jnp.zeros_like(kernel).at[1, 1].set(jnp.eye(kernel.shape[2], kernel.shape[3]))
        changed[name] = kernel.at[..., :copied].set(identity[..., :copied])
    return changed
