"""What DeiT's whole augmentation, and Muon, add to the time of Mini-ViT's step.

python -m benchmarks.step_costs
"""

from benchmarks import harness, techniques
from vit_jax import experiment, load_config


def main() -> None:
    augment = {f"augment.{key}": value for key, value in load_config("deit").augment.items()}
    variants = {
        "`mini_vit`": {},
        "with all of `deit`'s augmentation": augment,
        "with Muon": {"optimizer.name": "muon"},
    }
    small = {"data.source": "digits", "data.train_limit": 1280}
    runs = [
        techniques.Run(experiment.prepare(load_config("mini_vit", small | changes)))
        for changes in variants.values()
    ]
    seconds = techniques.race(runs, rounds=21)
    harness.print_table(
        ["step", "time"],
        [[name, f"{each / seconds[0]:.2f}"] for name, each in zip(variants, seconds, strict=True)],
    )


if __name__ == "__main__":
    main()
