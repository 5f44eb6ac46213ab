"""Reading an array at an index for each pixel, and counting such indices, on any device.

A CPU or a GPU follows indices quickly. A TPU follows them one at a time, but compares and
multiplies whole arrays quickly. So each function here has a second form for a TPU, with the same
result, and JAX picks the form when it compiles.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

Image = Shaped[Array, "rows columns channels"]
Coordinates = Float[Array, "rows columns"]


def histogram(indices: Int[Array, "..."], length: int) -> Int[Array, " length"]:
    """Counts how often each index from 0 to `length` - 1 occurs."""

    def by_index() -> Array:
        return jnp.bincount(indices.ravel(), length=length)

    def by_comparing() -> Array:
        return jax.nn.one_hot(indices.ravel(), length, dtype=int).sum(axis=0)

    return jax.lax.platform_dependent(tpu=by_comparing, default=by_index)


def look_up(table: Int[Array, " length"], indices: Int[Array, "..."]) -> Int[Array, "..."]:
    """Returns `table[indices]`."""

    def by_index() -> Array:
        return table[indices]

    def by_comparing() -> Array:
        is_chosen = jax.nn.one_hot(indices, len(table), dtype=table.dtype)
        return (is_chosen * jnp.broadcast_to(table, is_chosen.shape)).sum(axis=-1)

    return jax.lax.platform_dependent(tpu=by_comparing, default=by_index)


def resample(image: Image, y: Coordinates, x: Coordinates, order: int, fill: float) -> Image:
    """Returns the image's values at these coordinates, or `fill` where they lie outside it.

    An `order` of 0 takes the nearest pixel, and 1 interpolates bilinearly.
    """

    def by_index() -> Array:
        def channel(values: Array) -> Array:
            return jax.scipy.ndimage.map_coordinates(values, [y, x], order, cval=fill)

        return jax.vmap(channel, in_axes=2, out_axes=2)(image)

    def by_products() -> Array:
        shifted = image.astype(jnp.float32) - fill  # What lies outside is then 0, and adds nothing.

        def row(coordinates: tuple[Array, Array]) -> Array:
            row_weights = _weights(coordinates[0], image.shape[0], order)
            column_weights = _weights(coordinates[1], image.shape[1], order)
            # A TPU's default precision keeps 8 bits of each weight, and "high" keeps 16.
            blended_rows = jnp.einsum("pr,rcf->pfc", row_weights, shifted, precision="high")
            return (blended_rows * column_weights[:, None, :]).sum(axis=-1)

        # One row at a time: for all rows at once, `blended_rows` is hundreds of times the image.
        return (jax.lax.map(row, (y, x)) + fill).astype(image.dtype)

    return jax.lax.platform_dependent(tpu=by_products, default=by_index)


def _weights(points: Float[Array, " points"], size: int, order: int) -> Float[Array, "points size"]:
    """Returns each position's weight in each point, which falls from 1 to 0 over one pixel."""
    points = jax.lax.round(points) if order == 0 else points
    distances = jnp.abs(points[:, None] - jnp.arange(size)[None, :])
    return jnp.maximum(1 - distances, 0)
