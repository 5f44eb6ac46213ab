"""BatchNorm over the examples of all devices, without the padding."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


@contextlib.contextmanager
def masked_batch_norm(example_mask: jax.Array | None, axis_name: str | None) -> Iterator[None]:
    """Makes every BatchNorm weigh the examples of all devices equally, and ignore padding.

    Flax's own `mask` and `axis_name` would weigh the devices equally, however few examples one has.
    """

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if not isinstance(layer, nn.BatchNorm) or context.method_name != "__call__":
            return method(*args, **kwargs)
        fixed = layer.use_running_average
        uses_running_average = fixed or kwargs.get("use_running_average") or any(args[1:])
        if uses_running_average or not args:
            return method(*args, **kwargs)

        mean, var, count = _statistics(layer, args[0], example_mask, kwargs.get("mask"), axis_name)
        old = dict(layer.variables["batch_stats"])
        # The layer itself normalises, with this batch's statistics in place of the running ones.
        layer.put_variable("batch_stats", "mean", mean)
        layer.put_variable("batch_stats", "var", var)
        object.__setattr__(layer, "use_running_average", True)
        output = method(args[0])
        object.__setattr__(layer, "use_running_average", fixed)
        for name, new in (("mean", mean), ("var", var)):
            moved = layer.momentum * old[name] + (1 - layer.momentum) * new
            layer.put_variable("batch_stats", name, jnp.where(count > 0, moved, old[name]))
        return output

    with nn.intercept_methods(intercept):
        yield


def traced_with_statistics(
    trace: Callable[[str | None], Any], statistics: Iterable[str], axis_name: str
) -> Any:
    """Traces a step device by device, if all of its statistics are those of `nn.BatchNorm`."""
    batch_norms: set[str] = set()

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.BatchNorm):
            batch_norms.add("/".join(("batch_stats", *context.module.path)))
        return method(*args, **kwargs)

    with nn.intercept_methods(intercept):
        traced = trace(axis_name)
    if all(name.rpartition("/")[0] in batch_norms for name in statistics):
        return traced
    # Only the compiler can tell how a layer of the user's own combines its statistics.
    return trace(None)


def _statistics(
    layer: nn.BatchNorm, x: jax.Array, example_mask: Any, mask: Any, axis_name: str | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    kept = [axis % x.ndim for axis in jax.tree.leaves(layer.axis)]
    axes = [axis for axis in range(x.ndim) if axis not in kept]
    x = x.astype(jnp.float32)
    has_row_per_example = example_mask is not None and len(example_mask) == len(x)
    rows = example_mask if has_row_per_example else jnp.ones(len(x), bool)
    counted = rows.reshape(-1, *[1] * (x.ndim - 1)) & (True if mask is None else mask)
    x = jnp.where(counted, x, 0)
    sums = jnp.stack([x.sum(axes), (x * x).sum(axes), _count(counted, x.shape, axes)])
    total, squares, count = jax.lax.psum(sums, axis_name) if axis_name else sums
    mean = total / jnp.maximum(count, 1)
    # A micro-batch of only padding has no statistics. A variance of 0 would blow up its values.
    var = jnp.where(count > 0, jnp.maximum(squares / jnp.maximum(count, 1) - mean * mean, 0), 1)
    return mean, var, count


def _count(counted: jax.Array, shape: tuple[int, ...], axes: list[int]) -> jax.Array:
    """Counts the values that are not padding, without broadcasting the mask to their shape."""
    copies = 1
    for axis in axes:
        copies *= shape[axis] // counted.shape[axis]
    features = [size for axis, size in enumerate(shape) if axis not in axes]
    return jnp.broadcast_to(counted.sum(axes, dtype=jnp.float32) * copies, features)
