"""Loss and accuracy over the course of one run or several."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

_STYLES: dict[str, dict[str, Any]] = {
    "train": {"linewidth": 1, "alpha": 0.7},
    "val": {"marker": "s", "markersize": 3, "linestyle": "--"},
    "test": {"marker": "o", "markersize": 3},
}


def draw_curves(runs: dict[str, list[dict[str, Any]]], by: str = "epoch") -> Figure:
    """`runs` has the lines of each `metrics.jsonl` by name. `by` is the key for the x axis."""
    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    translates = any("val_bleu" in line for lines in runs.values() for line in lines)
    scores = ["loss", "accuracy", *["bleu"] * translates]
    for axes, score in zip(figure.subplots(1, len(scores)), scores, strict=True):
        for number, (name, lines) in enumerate(runs.items()):
            for order, (split, style) in enumerate(_STYLES.items()):
                key = f"{split}_{score}"
                if points := [(line[by], line[key]) for line in lines if key in line]:
                    axes.plot(
                        *zip(*points, strict=True),
                        label=f"{name} {split}".strip(),
                        color=f"C{number if len(runs) > 1 else order}",
                        **({"marker": "."} if len(points) == 1 else {}) | style,
                    )
        axes.set(xlabel=by, title="BLEU" if score == "bleu" else score.capitalize(), xlim=0)
        axes.grid(alpha=0.3)
        if score == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        if axes.lines:
            for text in axes.legend(handles=list(axes.lines), fontsize="small").get_texts():
                text.set_parse_math(False)
    return figure
