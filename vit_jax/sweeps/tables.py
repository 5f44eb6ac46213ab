"""A comparison as a table: for the terminal, the report, a spreadsheet and a paper."""

import csv
import io
from typing import Any

from vit_jax.messages import as_text, is_fraction, printable
from vit_jax.sweeps.compare import Comparison
from vit_jax.sweeps.intervals import MAX_SEEDS
from vit_jax.text_files import as_cell

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[*-"}  # A row must not seem to be an option, nor "--" a dash.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def cells(comparison: Comparison) -> list[list[str]]:
    """Returns the header, and then a row for each group."""
    metric = comparison.metric
    rows = comparison.rows
    optional = ("changed code", "range", "more seeds")

    def signed(value: float) -> str:
        return f"{100 * value:+.2f}" if is_fraction(metric) else f"{value:+.3g}"

    def line(row: dict[str, Any]) -> dict[str, str]:
        score = "" if row["mean"] is None else as_text(metric, row["mean"])
        if row["std"] is not None:
            score += f" ± {as_text(metric, row['std'])}"
        runs = str(row["runs"])
        if row["diverged"]:
            runs += f" ({row['diverged']} diverged)"
        compared = row["verdict"] != "baseline" and row["difference"] is not None
        difference = "difference" + (" (points)" if is_fraction(metric) else "")
        return {key: "-" if x is None else str(x) for key, x in row["settings"].items()} | {
            "changed code": _code(row),
            "range": _range(row),
            "runs": runs,
            f"{metric.replace('_', ' ')} ± std": score,
            "TFLOP": "" if row["tflop"] is None else f"{row['tflop']:.3g}",
            difference: signed(row["difference"]) if compared else "",
            "95% interval": " to ".join(map(signed, row["interval"] or ())),
            "verdict": row["verdict"],
            "more seeds": _more_seeds(row),
        }

    lines = [line(row) for row in rows]
    header = [name for name in lines[0] if name not in optional or any(x[name] for x in lines)]
    table = (header, *([each[name] for name in header] for each in lines))
    return [[printable(cell) for cell in row] for row in table]


def _code(row: dict[str, Any]) -> str:
    files = [name.removeprefix("vit_jax/") for name in row["code"]]
    return ", ".join(files[:2]) + (f" and {len(files) - 2} more" if len(files) > 2 else "")


def _range(row: dict[str, Any]) -> str:
    if "edges" not in row:
        return ""
    return f"best of {row['tried']}" + (", at the edge" if row["edges"] else "")


def _more_seeds(row: dict[str, Any]) -> str:
    if "more_seeds" not in row:
        return ""
    return f"about {row['more_seeds']}" if row["more_seeds"] else f"over {MAX_SEEDS:,}"


def as_table(comparison: Comparison) -> str:
    table = cells(comparison)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_latex(comparison: Comparison) -> str:
    """Returns a `tabular` that needs no package."""
    table = cells(comparison)
    header, *lines = (" & ".join(x.translate(_LATEX) for x in row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *lines, r"\hline", r"\end{tabular}"])


def as_csv(comparison: Comparison) -> str:
    """Returns a CSV table in which each number has a column of its own, and is not rounded."""

    def line(row: dict[str, Any]) -> dict[str, Any]:
        low, high = row["interval"] or (None, None)
        names = ("metric", "runs", "diverged", "mean", "std", "tflop", "difference")
        found = row["settings"] | {"code": " ".join(row["code"])} | {n: row[n] for n in names}
        found |= {"low": low, "high": high, "verdict": row["verdict"]}
        edges = {"at_edge": bool(row["edges"])} if "edges" in row else {}
        return found | {"more_seeds": row.get("more_seeds")} | edges

    lines = [line(row) for row in comparison.rows]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        ["" if x is None else as_cell(x) for x in row]
        for row in (lines[0], *(each.values() for each in lines))
    )
    # Without a byte-order mark, Excel does not read the file as UTF-8.
    return ("" if text.getvalue().isascii() else "\ufeff") + text.getvalue().rstrip("\n")
