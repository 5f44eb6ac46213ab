"""Draws the training curves: every logged metric, for one run or for several."""

import math
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from vit_jax.messages import is_fraction

_LONE: dict[str, Any] = {"marker": "."}  # A single point has no line to show it.
_STYLES: dict[str, dict[str, Any]] = {
    "train": {"linewidth": 1, "alpha": 0.7},
    "val": {"marker": "s", "markersize": 3, "linestyle": "--"},
    "test": {"marker": "o", "markersize": 3},
}


def metric_names(lines: Iterable[dict[str, Any]]) -> list[str]:
    """Lists the logged metrics without their splits' prefixes, with the loss first."""
    keys = (key.partition("_") for line in lines for key in line)
    names = dict.fromkeys(["loss", *(name for split, _, name in keys if split in _STYLES)])
    # With an EMA, each score has a twin from the weights before averaging.
    hidden = {"examples", *(f"{name}_raw" for name in names)}
    return [name for name in names if name not in hidden]


def draw_curves(runs: dict[str, list[dict[str, Any]]], by: str = "epoch") -> Figure:
    """Draws each metric against `by`. `runs` has each run's lines of `metrics.jsonl` by name."""
    scores = metric_names(line for lines in runs.values() for line in lines)
    columns = 2 if len(scores) in (2, 4) else min(len(scores), 3)
    rows = math.ceil(len(scores) / columns)
    figure = Figure(figsize=(10, 0.6 + 3.2 * rows), dpi=110, layout="constrained")
    for place, score in enumerate(scores, start=1):
        axes = figure.add_subplot(rows, columns, place)
        for number, (name, lines) in enumerate(runs.items()):
            for order, (split, style) in enumerate(_STYLES.items()):
                key = f"{split}_{score}"
                if points := [(line[by], line[key]) for line in lines if key in line]:
                    axes.plot(
                        *zip(*points, strict=True),
                        label=f"{name} {split}".strip(),
                        color=f"C{number if len(runs) > 1 else order}",
                        **(_LONE if len(points) == 1 else {}) | style,
                    )
        axes.set(xlabel=by, xlim=0)
        axes.set_title(score.replace("_", " "), parse_math=False)
        axes.grid(alpha=0.3)
        if is_fraction(score):
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        if axes.lines:
            for text in axes.legend(handles=list(axes.lines), fontsize="small").get_texts():
                text.set_parse_math(False)
    return figure
