"""A comparison's score against one of the keys that were varied."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from vit_jax.comparison.groups import Comparison
from vit_jax.messages import is_share
from vit_jax.viz.drawing import caption

MOST_LINES_NAMED = 8


def against(comparison: Comparison, key: str) -> Figure:
    """A dot for each run, and a line of means for each setting of the other keys."""
    values = list(
        {repr(row["settings"][key]): row["settings"][key] for row in comparison.rows}.values()
    )
    numeric = all(type(value) in (int, float) for value in values)
    values = sorted(values) if numeric else values
    lines: dict[str, list[dict[str, Any]]] = {}
    for row in filter(lambda row: row["values"], comparison.rows):
        others = [f"{k.rpartition('.')[2]}={v}" for k, v in row["settings"].items() if k != key]
        lines.setdefault(", ".join([*others, *row["code"][:1]]), []).append(row)

    figure = Figure(figsize=(5, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, (name, rows) in enumerate(lines.items()):
        shift, colour = 0.3 * (number - (len(lines) - 1) / 2) / len(lines), f"C{number}"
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
    if is_share(comparison.metric):
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    if 1 < len(lines) <= MOST_LINES_NAMED:
        axes.legend(fontsize="small")
    return figure
