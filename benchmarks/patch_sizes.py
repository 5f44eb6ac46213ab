"""Mini-ViT's accuracy, time and memory against the number of its patches.

    python -m benchmarks.patch_sizes

Draws docs/figures/patch_sizes.png. Each run sees the same images once. The memory is what the
compiler sets aside for a step that takes its whole batch at once, as an accelerator would.
"""

from matplotlib.figure import Figure

from benchmarks import harness
from vit_jax import experiment, load_config

SHORT = harness.TUNING | {"data.train_limit": 12_800, "data.eval_limit": 2_000, "train.epochs": 1}
PATCH_SIZES = (8, 4, 2)
COLUMNS = ("val accuracy (%)", "ms an image", "MB an image")


def measure(patch_size: int) -> tuple[float, float, float]:
    overrides = SHORT | {"model.patch_size": patch_size}
    results = harness.train_here(load_config("mini_vit_tuned", overrides))
    whole = {"runtime.devices": 1, "runtime.micro_batch": 128}
    trainer = experiment.prepare(load_config("mini_vit_tuned", overrides | whole))
    step = trainer.compiled_step(trainer.start(), next(trainer.batches(range(1))))
    megabytes = step.memory_analysis().temp_size_in_bytes / 128 / 1e6
    return 100 * results["val_accuracy"], 1e3 / results["images_per_second"], megabytes


def main() -> None:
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
    main()
