"""What may come before the patches: whitening, and the convolutions of a hybrid.

A convolution assumes that nearby pixels belong together and that a pattern means the same
everywhere. A ViT has to learn both from data, and on small data that is what it lacks.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

Maps = Float[Array, "batch rows columns channels"]
SmallerMaps = Float[Array, "batch new_rows new_columns new_channels"]


def whitening_matrix(patches: Float[Array, "... size"]) -> Float[Array, "size size"]:
    """Returns the matrix that turns these patches into uncorrelated values of about equal variance.

    Neighbouring pixels are nearly equal, so a patch's brightness varies thousands of times more
    than its texture, and gradient descent is slow to notice the texture.
    """
    flat = patches.reshape(-1, patches.shape[-1]).astype(jnp.float32)
    variances, directions = jnp.linalg.eigh(flat.T @ flat / len(flat))
    floor = 5e-3  # Directions with less variance than this are noise: don't blow them up.
    return directions / jnp.sqrt(jnp.maximum(variances, 0) + floor)[None]


class WhitenPatches(nn.Module):
    """Whitens each patch in place, by a fixed matrix measured on the images given to `init`.

    Whitening is linear and a linear layer follows, so it changes how the model learns, and not
    what the model can express.
    """

    patch_size: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        batch, rows, columns, channels = x.shape
        size = self.patch_size
        grid = x.reshape(batch, rows // size, size, columns // size, size, channels).swapaxes(2, 3)
        patches = grid.reshape(-1, size * size * channels)
        matrix = self.variable("constants", "matrix", whitening_matrix, patches).value
        whitened = patches @ matrix.astype(x.dtype)
        return whitened.reshape(grid.shape).swapaxes(2, 3).reshape(x.shape)


class ConvLayer(nn.Module):
    """A 3x3 convolution, a 2x2 max-pool if asked for, a norm, and GELU."""

    channels: int
    norm: str
    pool: bool = False

    @nn.compact
    def __call__(self, x: Maps, *, train: bool) -> SmallerMaps:
        x = nn.Conv(self.channels, (3, 3), use_bias=False, name="conv")(x)
        if self.pool:
            x = self.max_pool(x)
        if self.norm == "batch":
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9, name="norm")(x)
        elif self.norm == "group":
            x = nn.GroupNorm(num_groups=1, name="norm")(x)
        else:
            raise ValueError(f"norm={self.norm!r} must be batch or group.")
        return nn.gelu(x)

    def max_pool(self, x: Maps) -> SmallerMaps:
        return nn.max_pool(x, window_shape=(2, 2), strides=(2, 2))


class ConvStem(nn.Module):
    """Stages of convolutions. Each halves the resolution, then adds its residual layers."""

    channels: tuple[int, ...] = (64, 128)  # One entry for each stage.
    residual_layers: tuple[int, ...] = (1, 1)  # Likewise.
    norm: str = "batch"  # Or "group", which does not depend on the rest of the batch.
    whiten_stride: int = 0  # Start by whitening 2x2 patches this far apart (1 or 2), or not (0).

    @property
    def stride(self) -> int:
        """How many pixels apart the outputs are."""
        return max(self.whiten_stride, 1) * 2 ** len(self.channels)

    @nn.compact
    def __call__(self, x: Maps, *, train: bool) -> SmallerMaps:
        if self.whiten_stride:
            x = self.whiten(x)
        for stage, channels in enumerate(self.channels):
            x = ConvLayer(channels, self.norm, pool=True, name=f"stage_{stage}")(x, train=train)
            y = x
            for index in range(self.residual_layers[stage]):
                y = ConvLayer(channels, self.norm, name=f"stage_{stage}_{index}")(y, train=train)
            x = x + y if self.residual_layers[stage] else x
        return x

    def whiten(self, x: Maps) -> SmallerMaps:
        """A fixed first layer (Jordan 2024, arXiv:2404.00498). Both signs pass, so none is lost."""
        _, rows, columns, _ = x.shape
        # Repeat the last row and column. jnp.pad's "edge" does too, but does not export to ONNX.
        x = jnp.concatenate([x, x[:, -1:]], axis=1)
        x = jnp.concatenate([x, x[:, :, -1:]], axis=2)
        step = self.whiten_stride
        corners = [
            x[:, i : i + rows : step, j : j + columns : step] for i in (0, 1) for j in (0, 1)
        ]
        patches = jnp.concatenate(corners, axis=-1)  # [batch, rows / step, columns / step, 12]
        matrix = self.variable("constants", "matrix", whitening_matrix, patches).value
        return nn.gelu(patches @ jnp.concatenate([matrix, -matrix], axis=1).astype(x.dtype))
