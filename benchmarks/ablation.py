"""What a hybrid's attention adds, and its whole Transformer, on held-out training images.

    python -m benchmarks.ablation sprint --seeds=3

Each part is taken out and nothing is put in its place, so the smaller models also compute less.
"""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from benchmarks import harness
from vit_jax import load_config
from vit_jax.config import default_config
from vit_jax.models import Attention


def no_attention(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    if isinstance(context.module, Attention) and context.method_name == "__call__":
        return 0 * args[0]
    return method(*args, **kwargs)


def stem_alone(config: Any) -> None:
    unset = default_config()
    unset.model.name, unset.init.convolutions = "resnet", config.init.convolutions
    config.model, config.init = unset.model, unset.init


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
        spread = f" ({min(scores):.2%} to {max(scores):.2%})" * (args.seeds > 1)
        rows.append(
            [variant, f"{results[0]['parameters']:,}", f"{statistics.mean(scores):.2%}{spread}"]
        )
    harness.print_table([f"`{args.config}`", "parameters", "`val` accuracy"], rows)


if __name__ == "__main__":
    main()
