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
    side: int  # In patches.
    grid: tuple[int, int]
    before: int = 0  # How many learned tokens come before the patches. Any others come after.
    shift: int = 0  # Swin moves the windows of every other block (Liu et al. 2021).

    def mask(self, tokens: int) -> Bool[Array, "1 1 tokens tokens"]:
        """The definition: which pairs may meet. As a mask it saves no work, but it can be drawn."""
        row, column = (np.indices(self.grid).reshape(2, -1) + self.shift) // self.side
        window = jnp.full(tokens, -1).at[self._patches].set(row * (column.max() + 1) + column)
        query, key = window[:, None], window[None]
        return ((query == key) | (query < 0) | (key < 0))[None, None]

    def attend(self, attend: Callable[..., Array], query: Heads, key: Heads, value: Heads) -> Heads:
        """The same result for less work: each window becomes an example of a larger batch."""
        real = self.cut(jnp.ones((key.shape[0], self.grid[0] * self.grid[1]), bool))
        inside = [self.cut(x[:, self._patches]) for x in (query, key, value)]

        def learned(x: Array) -> Array:
            return jnp.concatenate([x[:, : self.before], x[:, self._patches.stop :]], axis=1)

        if extra := learned(key).shape[1]:
            for n, x in ((1, key), (2, value)):
                copies = jnp.repeat(learned(x), self._counts[0] * self._counts[1], axis=0)
                inside[n] = jnp.concatenate([inside[n], copies], axis=1)
        mask = jnp.pad(real, ((0, 0), (0, extra)), constant_values=True)[:, None, None]
        patches = self.join(attend(*inside, mask))
        if not extra:
            return patches
        others = attend(learned(query), key, value, None)
        return jnp.concatenate([others[:, : self.before], patches, others[:, self.before :]], 1)

    def cut(self, x: Shaped[Array, "batch patches *rest"]) -> Shaped[Array, "windows area *rest"]:
        """Pads the grid with zeros to whole windows. A reshape and a transpose then cut it up."""
        (down, across), side, rest = self._counts, self.side, x.shape[2:]
        margins = [(self.shift, -(n + self.shift) % side) for n in self.grid]
        x = jnp.pad(x.reshape(x.shape[0], *self.grid, -1), [(0, 0), *margins, (0, 0)])
        x = x.reshape(x.shape[0], down, side, across, side, -1).swapaxes(2, 3)
        return x.reshape(-1, side * side, *rest)

    def join(self, x: Shaped[Array, "windows area *rest"]) -> Shaped[Array, "batch patches *rest"]:
        """The reverse of `cut`."""
        (down, across), side, rest = self._counts, self.side, x.shape[2:]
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
