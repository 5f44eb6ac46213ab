"""Attention within windows (ViTDet: Li et al. 2022, arXiv:2203.16527, section 3).

With N patches, full attention compares N x N pairs. If each looks only within its own window of
W x W patches, there are N x W x W, which grows no faster than the image. No weight changes, so this
works on a pretrained model too. A few blocks stay global, and carry news between the windows.

Learned tokens, such as the class token, see every patch and are seen from every window.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

Heads = Float[Array, "batch tokens heads head_dim"]


@dataclasses.dataclass(frozen=True)
class Windows:
    """Limits attention to square windows of patches. Give one to `Attention` as its `windows`."""

    side: int  # In patches.
    grid: tuple[int, int]
    before: int = 0  # How many learned tokens come before the patches. Any others come after.
    shift: int = 0  # Swin moves the windows of every other block (Liu et al. 2021).

    def mask(self, tokens: int) -> Bool[Array, "1 1 tokens tokens"]:
        """Returns which pairs of tokens may meet. A mask saves no work, but it can be drawn."""
        row, column = (np.indices(self.grid).reshape(2, -1) + self.shift) // self.side
        # Each patch gets its window's number, and each learned token gets -1.
        window = jnp.full(tokens, -1).at[self._patches].set(row * (column.max() + 1) + column)
        query = window[:, None]
        key = window[None]
        return ((query == key) | (query < 0) | (key < 0))[None, None]

    def attend(self, attend: Callable[..., Array], query: Heads, key: Heads, value: Heads) -> Heads:
        """Gives the mask's result for less work: each window becomes an example of a batch."""
        is_patch = self.cut(jnp.ones((key.shape[0], self.grid[0] * self.grid[1]), bool))
        queries = self.cut(query[:, self._patches])
        keys = self.cut(key[:, self._patches])
        values = self.cut(value[:, self._patches])

        def learned(x: Array) -> Array:
            return jnp.concatenate([x[:, : self.before], x[:, self._patches.stop :]], axis=1)

        if extra := learned(key).shape[1]:  # Every window gets a copy of the learned tokens.
            count = self._counts[0] * self._counts[1]
            keys = jnp.concatenate([keys, jnp.repeat(learned(key), count, axis=0)], axis=1)
            values = jnp.concatenate([values, jnp.repeat(learned(value), count, axis=0)], axis=1)
        mask = jnp.pad(is_patch, ((0, 0), (0, extra)), constant_values=True)[:, None, None]
        patches = self.join(attend(queries, keys, values, mask))
        if not extra:
            return patches
        others = attend(learned(query), key, value, None)
        return jnp.concatenate([others[:, : self.before], patches, others[:, self.before :]], 1)

    def cut(self, x: Shaped[Array, "batch patches *rest"]) -> Shaped[Array, "windows area *rest"]:
        """Pads the grid with zeros to whole windows. A reshape and a transpose then cut it up."""
        down, across = self._counts
        side = self.side
        rest = x.shape[2:]
        margins = [(self.shift, -(n + self.shift) % side) for n in self.grid]
        x = jnp.pad(x.reshape(x.shape[0], *self.grid, -1), [(0, 0), *margins, (0, 0)])
        x = x.reshape(x.shape[0], down, side, across, side, -1).swapaxes(2, 3)
        return x.reshape(-1, side * side, *rest)

    def join(self, x: Shaped[Array, "windows area *rest"]) -> Shaped[Array, "batch patches *rest"]:
        """The reverse of `cut`."""
        down, across = self._counts
        side = self.side
        rest = x.shape[2:]
        x = x.reshape(-1, down, across, side, side, int(np.prod(rest))).swapaxes(2, 3)
        x = x.reshape(x.shape[0], down * side, across * side, -1)
        x = x[:, self.shift :, self.shift :][:, : self.grid[0], : self.grid[1]]
        return x.reshape(x.shape[0], -1, *rest)

    @property
    def _patches(self) -> slice:
        return slice(self.before, self.before + self.grid[0] * self.grid[1])

    @property
    def _counts(self) -> list[int]:
        return [-(-(n + self.shift) // self.side) for n in self.grid]
