"""Two ways to stop XLA from fusing steps on a CPU, for the models in which fusing does harm."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_vjp
def stored(x: Array) -> Array:
    """Returns `x` unchanged, and makes XLA write it and its gradient to memory once.

    XLA computes cheap element-wise steps again for each reader, however long their chain, and
    barriers do not prevent that. XLA never repeats a division, so this function divides by 1.
    """
    return x / (1 + 0 * x)


stored.defvjp(lambda x: (stored(x), None), lambda _, grad: (stored(grad),))


def unfused(x: Array) -> Array:
    """Returns `x` through a rounding that changes nothing, which XLA cannot fuse with a product.

    A product that is fused with the norm before it keeps a buffer of its own, in every layer.
    """
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
