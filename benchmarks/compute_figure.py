"""Draws docs/figures/compute.png from the table of recipes in docs/results.md.

python -m benchmarks.compute_figure
"""

import re

from matplotlib.figure import Figure

from benchmarks import harness

# The name, parameters, TFLOP, the Transformer's share, the time and the accuracy.
ROW = re.compile(r"^\| `(\w+)`[^|]* \| [\d,]+ \| ([\d,.]+) \| \d+% \|[^|]+\| \**([\d.]+)%", re.M)
REFERENCE = 71.68


def main() -> None:
    rows = ROW.findall((harness.ROOT / "docs" / "results.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, tflop, accuracy in rows:
        axes.plot(float(tflop.replace(",", "")), float(accuracy), "o", label=name)
    axes.axhline(REFERENCE, color="grey", linestyle="--", label="the published reference")
    axes.set(xscale="log", xlabel="training compute (TFLOP)", ylabel="test accuracy (%)")
    axes.set_title("CIFAR-10 from scratch")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(harness.FIGURES / "compute.png", dpi=110)


if __name__ == "__main__":
    main()
