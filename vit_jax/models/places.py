"""Tells a ViT's encoder where each token is in the image.

Rotary and relative positions and windows act inside attention, so attention needs the tokens' rows
and columns. Patch dropout changes which tokens there are, and a head may read a grid of them.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax import models
from vit_jax.models.patch_dropout import kept_tokens
from vit_jax.models.positions import Coords


def grid_places(rows: int, columns: int, before: int, after: int) -> Coords:
    """Returns the coordinates of `before` learned tokens, the patches, and `after` more tokens."""
    index = jnp.arange(rows * columns)  # The patches come row by row.
    patches = jnp.stack([index // columns, index % columns], axis=-1)
    return jnp.concatenate([jnp.full((before, 2), -1), patches, jnp.full((after, 2), -1)])[None]


def forward_with_coords(vit: Any, images: Array, *, train: bool) -> Float[Array, "batch outputs"]:
    """Runs the three stages of `ViT.__call__`, and gives `encode` the coordinates that it needs."""
    x = vit.embed(images, train=train)
    rows, columns = vit.patch_grid(images.shape[1:3])
    coords = vit.token_coords(rows, columns)
    if train and vit.patch_dropout:
        counts = (len(x), len(vit.learned), rows * columns, vit.registers)
        kept = kept_tokens(vit.make_rng("dropout"), *counts, vit.patch_dropout)
        x = jnp.take_along_axis(x, kept[..., None], axis=1)
        coords = coords[0, kept]
    where: dict[str, Any] = {"coords": coords} if vit.positions_in_attention else {}
    where |= {"grid": (rows, columns)} if vit.window else {}
    if vit.head_blocks:
        from vit_jax.models.taps import encode_and_read

        return encode_and_read(vit, x, (rows, columns), train=train, **where)
    x = vit.encode(x, train=train, **where)
    return vit.readout(x, train=train)


def attention_fields(
    vit: Any, index: int, coords: Coords | None, grid: tuple[int, int] | None
) -> dict[str, Any]:
    """Returns the fields that tell the attention of block `index` where its tokens are."""
    fields: dict[str, Any] = {}
    is_global = (vit.depth - 1 - index) % vit.global_every == 0
    if vit.window and not is_global:
        if grid is None or vit.patch_dropout:
            raise ValueError("With windows, encode needs every patch, and grid=(rows, columns).")
        fields["windows"] = models.Windows(vit.window, grid, len(vit.learned))
    if vit.positions_in_attention:
        if coords is None:  # The caller may have left out any of the patches.
            raise ValueError(
                f"With positions={vit.positions!r}, encode needs to know where its tokens "
                "are. Give it coords=vit.token_coords(rows, columns)[:, kept_tokens]."
            )
        fields["rope_coords" if vit.positions == "rope" else "relative_coords"] = coords
    return fields
