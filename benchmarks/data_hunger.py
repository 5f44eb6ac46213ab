"""A ViT, a hybrid and a ResNet against the amount of training data, with equal compute.

    python -m benchmarks.data_hunger

Draws docs/figures/data_hunger.png. Each model keeps its own recipe, and gets as many whole epochs
as come nearest to the budget. All are scored on the same 5,000 held-out training images.
"""

import argparse

from matplotlib.figure import Figure

from benchmarks import harness, recipes
from vit_jax import load_config

MODELS = {"mini_vit_tuned": "ViT", "hybrid": "hybrid", "resnet": "ResNet"}
SIZES = (1_000, 4_000, 16_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tflop", type=float, default=10.7, help="for each run")
    budget = parser.parse_args().tflop * 1e12
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes, rows = figure.subplots(), []
    for name, label in MODELS.items():
        images = budget / recipes.cost_of(load_config(name)).flops_per_image
        scores, cells = [], []
        for size in SIZES:
            epochs = round(images / size)
            short = {"data.train_limit": size, "train.epochs": epochs}
            short["optimizer.warmup_epochs"] = epochs / 10
            results = harness.train_here(load_config(name, harness.TUNING | short))
            scores.append(100 * results["val_accuracy"])
            cells.append(f"{scores[-1]:.1f}% ({epochs} epochs)")
        axes.plot(SIZES, scores, "o-", label=label)
        rows.append([f"`{name}`", *cells])
    axes.set(xscale="log", xlabel="training images", ylabel="val accuracy (%)")
    axes.set_xticks(SIZES, [f"{size:,}" for size in SIZES])
    axes.set_title(f"CIFAR-10, {budget / 1e12:.1f} TFLOP for each point")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(harness.FIGURES / "data_hunger.png", dpi=110)
    harness.print_table(["config", *(f"{size:,} images" for size in SIZES)], rows)


if __name__ == "__main__":
    main()
