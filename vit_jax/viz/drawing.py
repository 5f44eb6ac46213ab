"""Matplotlib, set up so that users' text is drawn as they wrote it."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes

from vit_jax.messages import printable

_WIDE_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "PingFang SC", "Hiragino Sans", "Microsoft YaHei"),
    *("Malgun Gothic", "Arial Unicode MS", "Nirmala UI", "Noto Sans Devanagari", "Noto Sans Thai"),
)


@functools.cache
def _fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in installed)]


@functools.cache
def _drawable() -> set[int]:
    files = [font_manager.findfont(name) for name in _fonts()]
    return {code for file in files for code in font_manager.get_font(file).get_charmap()}


@contextlib.contextmanager
def plain_text() -> Iterator[None]:
    """Draw and save within this: "$" is then a dollar sign, and not the start of a formula."""
    style: Any = {"text.parse_math": False, "font.family": _fonts(), "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout")
        yield


def caption(text: str, most: int = 28) -> str:
    """Short enough for a plot. What no font here can draw is spelt as an escape, not as a box."""
    text = printable(text if len(text) <= most else f"{text[: most - 1]}…")
    return "".join(c if ord(c) in _drawable() else ascii(c)[1:-1] for c in text)


def show(axes: Axes, image: np.ndarray, title: str = "", **options: Any) -> None:
    axes.imshow(image, interpolation="nearest", **options)
    axes.set(xticks=[], yticks=[], title=title)


def mosaic(tiles: np.ndarray, columns: int, gap: float) -> np.ndarray:
    """[tiles, rows, columns, ...] as one picture, with lines of the value `gap` between them."""
    border = [(0, -len(tiles) % columns), (0, 1), (0, 1), *[(0, 0)] * (tiles.ndim - 3)]
    tiles = np.pad(tiles, border, constant_values=gap)
    lines = [np.concatenate(line, axis=1) for line in np.split(tiles, len(tiles) // columns)]
    return np.concatenate(lines)[:-1, :-1]
