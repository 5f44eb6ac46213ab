"""The report's figures, in Matplotlib: what a model learned, where it fails, and comparisons."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from vit_jax.inference import Classifier
from vit_jax.messages import is_fraction, printable
from vit_jax.sweeps.compare import Comparison
from vit_jax.viz import attention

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
    """Within this context, Matplotlib draws "$" as a dollar sign and not as a formula."""
    style: Any = {"text.parse_math": False, "font.family": _fonts(), "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout")
        yield


def caption(text: str, most: int = 28) -> str:
    """Shortens a text for a plot, and escapes the characters that no font here can draw."""
    text = printable(text if len(text) <= most else f"{text[: most - 1]}…")
    return "".join(c if ord(c) in _drawable() else ascii(c)[1:-1] for c in text)


def show(axes: Axes, image: np.ndarray, title: str = "", **options: Any) -> None:
    axes.imshow(image, interpolation="nearest", **options)
    axes.set(xticks=[], yticks=[], title=title)


def mosaic(tiles: np.ndarray, columns: int, gap: float) -> np.ndarray:
    """Joins [tiles, rows, columns, ...] into one image, with lines of value `gap` between."""
    border = [(0, -len(tiles) % columns), (0, 1), (0, 1), *[(0, 0)] * (tiles.ndim - 3)]
    tiles = np.pad(tiles, border, constant_values=gap)
    lines = [np.concatenate(line, axis=1) for line in np.split(tiles, len(tiles) // columns)]
    return np.concatenate(lines)[:-1, :-1]


# Figures of what an image model learned, and of where it fails.


MAX_NAMED_CLASSES = 30
MAX_CLASSES_WITH_COUNTS = 12  # With more, a cell is too small for its number.


def _figure(width: float = 4.5, height: float = 4.5) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
    return figure, figure.subplots()


def confusion_matrix(scores: dict[str, Any]) -> Figure:
    counts = np.array(scores["confusion"])
    all_names = list(scores["per_class"])
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shown = _most_confused(counts)
    counts = counts[np.ix_(shown, shown)]
    fractions = fractions[np.ix_(shown, shown)]
    names = [caption(all_names[number], 18) for number in shown]

    figure, axes = _figure(6, 5.5)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(names) < len(all_names):
        axes.set_title(f"The {len(names)} most confused of {len(all_names):,} classes")
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(names)), names)
    if len(names) > MAX_CLASSES_WITH_COUNTS:
        return figure
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, count or "", ha="center", va="center", color=colour, size=8)
    return figure


def _most_confused(counts: np.ndarray) -> np.ndarray:
    """Picks the classes with the most mistakes, as many as the figure has room to name."""
    mistakes = counts - np.diag(counts.diagonal())
    pairs = np.unravel_index(np.argsort(-mistakes, axis=None, kind="stable"), counts.shape)
    classes, first_seen = np.unique(np.stack(pairs, axis=1), return_index=True)
    return np.sort(classes[np.argsort(first_seen)[:MAX_NAMED_CLASSES]])


def patch_filters(model: Classifier) -> Figure:
    """Draws the projection's first principal components, as patches (ViT paper, figure 7)."""
    kernel = model.weights["params/patches/kernel"]
    flat = kernel.reshape(-1, kernel.shape[-1])
    if (whitening := model.weights.get("constants/whiten/matrix")) is not None:
        flat = whitening @ flat
    components = np.linalg.svd(flat, full_matrices=False)[0].T[:28]
    tiles = 0.5 + 0.5 * components / np.abs(components).max(axis=1, keepdims=True)
    figure, axes = _figure(4.5, 2.8)
    show(axes, mosaic(tiles.reshape(-1, *kernel.shape[:3]), 7, gap=1))
    axes.axis("off")
    return figure


def position_similarity(model: Classifier) -> Figure:
    """Draws a tile for each patch: the cosine between its position and every other patch's."""
    table = model.weights["params/positions"][0]
    patches = attention.patch_tokens(model)
    rows, columns = patches.shape
    # Tokens that joined after the positions were added have no row in the table.
    positions = table[patches.ravel()] if patches.max() < len(table) else table[-patches.size :]
    unit = positions / np.linalg.norm(positions, axis=1, keepdims=True)
    figure, axes = _figure(5, 4.3)
    show(axes, mosaic((unit @ unit.T).reshape(-1, rows, columns), columns, gap=np.nan), vmax=1)
    axes.axis("off")
    figure.colorbar(axes.images[0], label="cosine similarity")
    return figure


def attention_distance(model: Classifier, pixels: np.ndarray) -> Figure:
    maps = attention.image_attention(model, pixels)
    rows = model.preprocessing.size[0]
    each = [attention.mean_distance(seen, rows // len(seen.patches)) for seen in maps]
    distances = np.mean(each, axis=0)
    figure, axes = _figure(4.5, 3.4)
    axes.plot(distances, "o", color="C0", alpha=0.6)
    axes.set(xlabel="layer", ylabel="mean distance (pixels)", xticks=range(len(distances)))
    axes.set_ylim(0, 1.1 * distances.max() or None)
    axes.grid(alpha=0.3)
    return figure


def reliability(scores: dict[str, Any]) -> Figure:
    rows = scores["reliability"]
    confidence, accuracy, counts = (np.array([row[key] for row in rows]) for key in rows[0])
    figure, axes = _figure(4.2, 4)
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    axes.plot(confidence, accuracy, color="C0")
    axes.scatter(
        confidence, accuracy, s=10 + 200 * counts / counts.max(), color="C0", clip_on=False
    )
    axes.set(
        xlabel="the model's probability", ylabel="fraction that is right", xlim=(0, 1), ylim=(0, 1)
    )
    axes.grid(alpha=0.3)
    return figure


# A comparison's score against one of the keys that were varied.


MAX_LINES_NAMED = 8


def against(comparison: Comparison, key: str) -> Figure:
    """Draws a dot for each run, and a line of means for each setting of the other keys."""
    distinct = {repr(row["settings"][key]): row["settings"][key] for row in comparison.rows}
    values = list(distinct.values())
    numeric = all(type(value) in (int, float) for value in values)
    values = sorted(values) if numeric else values
    lines: dict[str, list[dict[str, Any]]] = {}
    for row in filter(lambda row: row["values"], comparison.rows):
        others = [f"{k.rpartition('.')[2]}={v}" for k, v in row["settings"].items() if k != key]
        lines.setdefault(", ".join([*others, *row["code"][:1]]), []).append(row)

    figure = Figure(figsize=(5, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, (name, rows) in enumerate(lines.items()):
        shift = 0.3 * (number - (len(lines) - 1) / 2) / len(lines)
        colour = f"C{number}"
        placed = sorted(
            (values.index(r["settings"][key]) + shift, r["mean"], r["values"]) for r in rows
        )
        places, means, _ = zip(*placed, strict=True)
        axes.plot(
            places,
            means,
            "_-" if numeric else "_",
            markersize=14,
            color=colour,
            label=caption(name, 44),
        )
        for place, _, each in placed:
            axes.plot([place] * len(each), each, ".", color=colour, alpha=0.6)
    axes.set_xticks(
        range(len(values)), [caption(str(value).rpartition("/")[2], 14) for value in values]
    )
    axes.set(
        xlabel=caption(key, 40),
        ylabel=caption(comparison.metric.replace("_", " ")),
        xlim=(-0.5, len(values) - 0.5),
    )
    axes.grid(alpha=0.3, axis="y")
    if is_fraction(comparison.metric):
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    if 1 < len(lines) <= MAX_LINES_NAMED:
        axes.legend(fontsize="small")
    return figure


def against_compute(comparison: Comparison) -> Figure:
    """Draws each group's score against its TFLOP, with a line along the `frontier`."""
    rows = {n: row for n, row in enumerate(comparison.rows, 1) if row["values"] and row["tflop"]}
    figure = Figure(figsize=(5, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    costs, means = zip(*frontier(list(rows.values()), comparison.maximize), strict=True)
    axes.step(costs, means, where="post", color="C1")
    for number, row in rows.items():
        axes.plot([row["tflop"]] * row["runs"], row["values"], ".", color="C0", alpha=0.4)
        axes.plot(row["tflop"], row["mean"], "_", markersize=14, color="C0")
        place = row["tflop"], row["mean"]
        axes.annotate(str(number), place, (8, 3), textcoords="offset points", fontsize="small")
    spent = [row["tflop"] for row in rows.values()]
    axes.set(xlabel="TFLOP", xscale="log" if max(spent) > 10 * min(spent) else "linear")
    axes.set_ylabel(caption(comparison.metric.replace("_", " ")))
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
    if is_fraction(comparison.metric):
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    return figure


def frontier(rows: list[dict[str, Any]], maximize: bool) -> list[tuple[float, float]]:
    """Returns the TFLOP and the score of each group that no cheaper group beats."""
    sign = 1 if maximize else -1
    found: list[tuple[float, float]] = []
    for row in sorted(rows, key=lambda row: (row["tflop"], -sign * row["mean"])):
        if not found or sign * row["mean"] > sign * found[-1][1]:
            found.append((row["tflop"], row["mean"]))
    return found
