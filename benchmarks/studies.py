"""Short training runs that compare models."""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from matplotlib.figure import Figure

from benchmarks import harness, recipes
from vit_jax import load_config
from vit_jax.config import default_config
from vit_jax.models import Attention
from vit_jax.training.build import prepare


def no_attention(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if isinstance(context.module, Attention) and context.method_name == "__call__":
        return 0 * args[0]
    return method(*args, **kwargs)


def stem_alone(config: Any) -> None:
    unset = default_config()
    unset.model.name = "resnet"
    unset.init.convolutions = config.init.convolutions
    config.model = unset.model
    config.init = unset.init


def ablation() -> None:
    """What a hybrid's attention adds, and its whole Transformer, on held-out training images.

        python -m benchmarks.studies ablation sprint --seeds=3

    Each part is taken out and nothing is put in its place, so the smaller models also compute less.
    """
    parser = argparse.ArgumentParser(description=ablation.__doc__)
    parser.add_argument("config")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    rows = []
    for variant in ("whole", "without attention", "without the Transformer"):
        results = []
        for seed in range(args.seeds):
            config = load_config(args.config, harness.TUNING | {"seed": seed})
            config.train.epochs = args.epochs or config.train.epochs
            with contextlib.ExitStack() as stack:
                if variant == "without attention":
                    stack.enter_context(nn.intercept_methods(no_attention))
                if variant == "without the Transformer":
                    stem_alone(config)
                results.append(harness.train_here(config))
        scores = [result["val_accuracy"] for result in results]
        spread = f" ({min(scores):.2%} to {max(scores):.2%})" if args.seeds > 1 else ""
        rows.append(
            [variant, f"{results[0]['parameters']:,}", f"{statistics.mean(scores):.2%}{spread}"]
        )
    harness.print_table([f"`{args.config}`", "parameters", "`val` accuracy"], rows)


def draw_curves(
    curves: dict[str, list[float]],
    counts: tuple[int, ...],
    counted: str,
    title: str,
    file: str,
    split: str = "val",
) -> None:
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, scores in curves.items():
        axes.plot(counts, scores, "o-", label=label)
    axes.set(xscale="log", xlabel=counted, ylabel=f"{split} accuracy (%)", title=title)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(harness.FIGURES / file, dpi=110)


MODELS = {"mini_vit_tuned": "ViT", "resnet": "CNN"}
SIZES = (500, 5_000)
LEAST_IMAGES = 2_500  # A smaller set gets as many steps as one of this size would.


def data_hunger() -> None:
    """A ViT and a CNN against the amount of training data, each with its whole recipe.

        python -m benchmarks.studies data_hunger

    Draws docs/figures/data_hunger.png. Every size gets at least its config's epochs. The points for
    all 50,000 images are those of the table of recipes in docs/results/recipes.md.
    """
    curves = {}
    rows = []
    on_all_images = {name: float(accuracy) for name, _, accuracy in recipes.measured()}
    for name, label in MODELS.items():
        scores = []
        cells = []
        for size in SIZES:
            config = load_config(name, harness.TUNING | {"data.score_test": True})
            config.data.train_limit = size
            repeats = max(1, LEAST_IMAGES // size)
            config.train.epochs *= repeats
            config.optimizer.warmup_epochs *= repeats
            results = harness.train_here(config)
            scores.append(100 * results["test_accuracy"])
            cells.append(
                f"{scores[-1]:.1f}% ({config.train.epochs} epochs, {results['tflop']:.0f} TFLOP)"
            )
        curves[label] = [*scores, on_all_images[name]]
        rows.append([f"`{name}`", *cells])
    harness.print_table(["config", *(f"{size:,} images" for size in SIZES)], rows)
    title = "CIFAR-10, 20 epochs or more at each size"
    counts = (*SIZES, 50_000)
    draw_curves(curves, counts, "training images", title, "data_hunger.png", "test")


LABELS = (250, 1_000, 4_000)


def label_counts() -> None:
    """What pretraining is worth, against the number of labels.

        python -m benchmarks.studies label_counts /tmp/simclr

    Draws docs/figures/label_counts.png. Every run draws the same number of labelled images, and
    is scored on the same 5,000 held-out training images.
    """
    parser = argparse.ArgumentParser(description=label_counts.__doc__)
    parser.add_argument("simclr", help="the workdir of that config")
    parser.add_argument("--views", type=int, default=100_000, help="for each run")
    args = parser.parse_args()
    starts = {
        "DINOv2-S, linear probe": ("linear_probe", {"data.image_size": 112}),
        "our SimCLR, fine-tuned": ("few_labels_tune", {"init_from": args.simclr}),
        "labels alone": ("few_labels", {}),
    }

    def score(name: str, start: dict[str, Any], count: int) -> float:
        epochs = round(args.views / count)
        short = {"data.labelled": count, "train.epochs": epochs}
        config = load_config(name, harness.TUNING | start | short)
        config.optimizer.warmup_epochs = epochs / 10
        return 100 * harness.train_here(config)["val_accuracy"]

    curves = {label: [score(*start, count) for count in LABELS] for label, start in starts.items()}
    draw_curves(curves, LABELS, "labels", "CIFAR-10, short runs", "label_counts.png")
    rows = [[label, *(f"{x:.1f}%" for x in scores)] for label, scores in curves.items()]
    harness.print_table(["start", *(f"{count:,} labels" for count in LABELS)], rows)


SHORT = harness.TUNING | {"data.train_limit": 12_800, "data.eval_limit": 2_000, "train.epochs": 1}
PATCH_SIZES = (8, 4, 2)
COLUMNS = ("val accuracy (%)", "ms an image", "MB an image")


def measure(patch_size: int) -> tuple[float, float, float]:
    overrides = SHORT | {"model.patch_size": patch_size}
    results = harness.train_here(load_config("mini_vit_tuned", overrides))
    whole = {"runtime.devices": 1, "runtime.micro_batch": 128}
    experiment = prepare(load_config("mini_vit_tuned", overrides | whole))
    step = experiment.step.compiled(
        experiment.step.initial_state(), next(experiment.batches(range(1)))
    )
    megabytes = step.memory_analysis().temp_size_in_bytes / 128 / 1e6
    return 100 * results["val_accuracy"], 1e3 / results["images_per_second"], megabytes


def patch_sizes() -> None:
    """Mini-ViT's accuracy, time and memory against the number of its patches.

        python -m benchmarks.studies patch_sizes

    Draws docs/figures/patch_sizes.png. Each run sees the same images once. The memory is what the
    compiler sets aside for a step that takes its whole batch at once, as an accelerator would.
    """
    patches = [(32 // size) ** 2 for size in PATCH_SIZES]
    rows = [measure(size) for size in PATCH_SIZES]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    names = [f"{count}\n({size}x{size})" for count, size in zip(patches, PATCH_SIZES, strict=True)]
    for index, axes in enumerate(figure.subplots(1, len(COLUMNS))):
        axes.bar_label(axes.bar(names, [row[index] for row in rows]), fmt="%.1f")
        axes.set(xlabel="patches", title=COLUMNS[index])
        axes.margins(y=0.15)
    figure.savefig(harness.FIGURES / "patch_sizes.png", dpi=100)
    cells = [[f"{value:.1f}" for value in row] for row in rows]
    harness.print_table(
        ["patches", *COLUMNS], [[count, *row] for count, row in zip(patches, cells, strict=True)]
    )


if __name__ == "__main__":
    harness.choose(ablation, data_hunger, label_counts, patch_sizes)
