"""A ViT at another resolution: more or fewer patches, and so more or fewer positions."""

import numpy as np
from PIL import Image


def resize_positions(
    positions: np.ndarray, old: tuple[int, int], new: tuple[int, int], antialias: bool = False
) -> np.ndarray:
    """Interpolates the patches' positions as a picture (ViT paper, section 3.2).

    `positions` is [1, tokens, width]. The class and distillation tokens come first, and stay.
    """
    special, patches = np.split(positions[0], [positions.shape[1] - old[0] * old[1]])
    down, across = (
        (_smooth if antialias else _bicubic)(before, after)
        for before, after in zip(old, new, strict=True)
    )
    grid = np.einsum("ia,jb,abw->ijw", down, across, patches.reshape(*old, -1), optimize=True)
    return np.concatenate([special, grid.reshape(new[0] * new[1], -1)])[None].astype(np.float32)


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's, as a matrix [new, old]. JAX and Pillow use another kernel, with other results."""
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x = np.abs(centres - taps)
    weights = np.where(x <= 1, ((a + 2) * x - a - 3) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])


def _smooth(old: int, new: int) -> np.ndarray:
    """With antialiasing, PyTorch's is Pillow's."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.asarray(identity.resize((old, new), Image.Resampling.BICUBIC))
