"""The recipes' size, compute and scores, as a table and as a figure."""

import dataclasses
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax
from matplotlib.figure import Figure

from benchmarks import harness
from vit_jax import load_config
from vit_jax.config import resolve
from vit_jax.config.architecture import build_image_model
from vit_jax.config.combinations import scratch_image_size
from vit_jax.runtime import jaxprs
from vit_jax.workdir.metadata import Metadata, read_json

CLASSES = 10  # In CIFAR-10.
TRAIN_IMAGES = 50_000


@dataclasses.dataclass
class Cost:
    parameters: int
    flops_per_image: int
    in_blocks: float  # The Transformer's share of them.


def cost_of(config: Any) -> Cost:
    module = build_image_model(config, CLASSES)
    image = jax.ShapeDtypeStruct((1, *scratch_image_size(config), 3), "float32")
    variables = jax.eval_shape(lambda x: module.init(jax.random.key(0), x, train=False), image)

    def count(module: Any) -> int:
        def total(params: Any, rest: Any, x: Any) -> Any:
            return module.apply(rest | {"params": params}, x, train=False).sum()

        traced = jax.make_jaxpr(jax.value_and_grad(total))(variables["params"], variables, image)
        return jaxprs.product_flops(jaxprs.needed(traced))

    whole = count(module)
    outside = count(module.clone(depth=0)) if hasattr(module, "depth") else whole
    return Cost(
        sum(x.size for x in jax.tree.leaves(variables["params"])), whole, 1 - outside / whole
    )


def table() -> None:
    """The size and the training compute of configs, and the scores of their finished runs.

        python -m benchmarks.recipes table CONFIG_OR_WORKDIR...

    FLOPs are counted as in `results.json`. A config that has not been run is counted at its final
    resolution, and without its teacher.
    """
    groups: dict[str, list[tuple[str, Any, dict[str, Any]]]] = defaultdict(list)
    for name in sys.argv[1:]:
        ran = Path(name, "results.json").is_file()
        config = Metadata.read(Path(name)).as_config() if ran else load_config(name)
        results = read_json(Path(name, "results.json")) if ran else {}
        groups[str(resolve(config, {"seed": 0}))].append((Path(name).name, config, results))
    rows = []
    for runs in groups.values():
        name, config, first = runs[0]
        cost = cost_of(config)
        images = config.data.train_limit or TRAIN_IMAGES * (1 - config.data.val_fraction)
        tflop = first.get("tflop", cost.flops_per_image * images * config.train.epochs / 1e12)
        row = [name, f"{cost.parameters:,}", f"{tflop:,.1f}", f"{cost.in_blocks:.0%}"]
        if scored := [results for *_, results in runs if "test_accuracy" in results]:
            row += [f"{statistics.mean(results['seconds'] for results in scored):,.0f} s"]
            row += [f"{statistics.mean(results['test_accuracy'] for results in scored):.2%}"]
        rows.append(row + ["not run"] * (6 - len(row)) + [len(scored)])
    header = [
        "config",
        "parameters",
        "TFLOP",
        "in the Transformer",
        "time",
        "test accuracy",
        "seeds",
    ]
    harness.print_table(header, rows)


# The name, parameters, TFLOP, the Transformer's share, the time and the accuracy.
ROW = re.compile(r"^\| `(\w+)`[^|]* \| [\d,]+ \| ([\d,.]+) \| \d+% \|[^|]+\| \**([\d.]+)%", re.M)
REFERENCE = 71.68  # The test accuracy that the project's reference description of Mini-ViT gives.


def measured() -> list[tuple[str, str, str]]:
    """Reads each recipe's name, TFLOP and accuracy from the table in docs/results/recipes.md."""
    return ROW.findall((harness.ROOT / "docs/results/recipes.md").read_text(encoding="utf-8"))


def figure() -> None:
    """Draws docs/figures/compute.png from the table of recipes in docs/results/recipes.md.

    python -m benchmarks.recipes figure
    """
    rows = sorted(measured(), key=lambda row: float(row[2]))
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, (_, _, accuracy) in enumerate(rows):
        axes.plot(float(accuracy), place, "C0o")
        axes.annotate(accuracy, (float(accuracy), place), (7, -3.5), textcoords="offset points")
    axes.set_yticks(range(len(rows)), [f"{name}, {tflop} TFLOP" for name, tflop, _ in rows])
    axes.axvline(REFERENCE, color="grey", linestyle="--", label="Mini-ViT's reference figure")
    axes.set(xlabel="test accuracy (%)", xlim=(None, 99), title="CIFAR-10 from scratch")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", loc="lower right")
    figure.savefig(harness.FIGURES / "compute.png", dpi=110)


if __name__ == "__main__":
    harness.choose(table, figure)
