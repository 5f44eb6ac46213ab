"""A comparison as text, for the terminal and for the report."""

from typing import Any

from vit_jax.comparison.groups import Comparison
from vit_jax.messages import as_text, is_share, printable


def cells(comparison: Comparison) -> list[list[str]]:
    """The header, and then a row for each group."""
    metric, rows = comparison.metric, comparison.rows
    coded = any(row["code"] for row in rows)

    def signed(value: float) -> str:
        return f"{100 * value:+.2f}" if is_share(metric) else f"{value:+.3g}"

    def line(row: dict[str, Any]) -> list[str]:
        score = "" if row["mean"] is None else as_text(metric, row["mean"])
        score += "" if row["std"] is None else f" ± {as_text(metric, row['std'])}"
        compared = row["verdict"] != "baseline" and row["difference"] is not None
        files = [name.removeprefix("vit_jax/") for name in row["code"]]
        return [
            *("-" if value is None else str(value) for value in row["settings"].values()),
            *[", ".join(files[:2]) + f" and {len(files) - 2} more" * (len(files) > 2)] * coded,
            f"{row['runs']}" + f" ({row['diverged']} diverged)" * bool(row["diverged"]),
            score,
            "" if row["tflop"] is None else f"{row['tflop']:.3g}",
            signed(row["difference"]) if compared else "",
            " to ".join(map(signed, row["interval"] or ())),
            row["verdict"],
        ]

    header = [
        *rows[0]["settings"],
        *["changed code"] * coded,
        "runs",
        f"{metric.replace('_', ' ')} ± std",
    ]
    header += ["TFLOP", "difference" + " (points)" * is_share(metric), "95% interval", "verdict"]
    return [[printable(cell) for cell in row] for row in (header, *map(line, rows))]


def as_table(comparison: Comparison) -> str:
    table = cells(comparison)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
