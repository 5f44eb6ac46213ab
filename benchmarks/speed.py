"""Mini-ViT on a CPU beside the PyTorch peer: training, inference and memory.

    python -m benchmarks.speed --peer-python=PYTHON_WITH_TORCH

We and the peer take turns, and each ratio is the median of the rounds' own ratios, since a
machine's speed drifts. Our rate is the real command's `images_per_second`, with data loading,
augmentation, logging and a checkpoint. The peer's is its median step on one resident batch.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import harness, steps

OURS = "ours"
ALL_TOKENS = "ours, every token in the last block"


def main() -> None:
    parser = harness.parser_with_peer(__doc__)
    parser.add_argument("--data", default="tfds:cifar10")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--peer-modes", default=",".join(harness.peer_modes()))
    parser.add_argument("--infer", type=Path, help="only time the inference of this model")
    args = parser.parse_args()
    if args.infer:
        return print(json.dumps({"images_per_second": inference_rate(args.infer)}))

    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["ANNOTATED_VIT_CACHE"] = str(scratch / "cache")
        short = {
            "data.source": args.data,
            "data.train_limit": 128 * args.steps,
            "data.eval_limit": 128,
            "train.epochs": 1,
        }
        decode = [*harness.MAIN, "--config=mini_vit", *harness.flags(short), "--dry-run"]
        subprocess.run(decode, check=True, capture_output=True)  # A real run decodes only once.
        training = defaultdict(list)
        inference = defaultdict(list)
        matmul = []
        for index in range(args.rounds):
            ours = {OURS: scratch / f"ours_{index}", ALL_TOKENS: scratch / f"all_{index}"}
            for name, mode in itertools.zip_longest(ours, args.peer_modes.split(",")):
                if name:
                    config = short | {"model.skip_unread": name == OURS}
                    training[name].append(harness.train("mini_vit", config, ours[name]))
                if mode:
                    outcome = harness.peer(args.peer_python, "speed", "--mode", mode, "--steps", 15)
                    training[f"peer, {mode}"].append(outcome)
            matmul.append(harness.peer(args.peer_python, "matmul").output["flops_per_second"])
            for name, mode in itertools.zip_longest(ours, args.peer_modes.split(",")):
                if name:
                    command = (sys.executable, "-m", "benchmarks.speed", "--infer", ours[name])
                    inference[name].append(harness.run(*command))
                if mode:
                    outcome = harness.peer(args.peer_python, "infer", "--mode", mode, "--steps", 9)
                    inference[f"peer, {mode}"].append(outcome)

        print_rates("training", training)
        print_rates("inference", inference)
        flops = steps.compare()
        products = {"PyTorch": statistics.median(matmul), "JAX": matmul_rate()}
        for name, rate in products.items():
            print(f"A 2048x2048 product runs at {rate / 1e9:.0f} GFLOP/s in {name}.")
        peak = max(products.values())
        for name, each in ((OURS, flops[-1]), (ALL_TOKENS, flops[-2])):
            share = statistics.median(rates(training[name])) * each / peak
            print(f"{name}: {each / 1e6:.0f} MFLOP an image, {share:.0%} of the better rate")


def matmul_rate() -> float:
    import jax

    a = jax.random.normal(jax.random.key(0), (2048, 2048))
    seconds = timeit.repeat(lambda: (a @ a).block_until_ready(), number=1, repeat=30)
    return 2 * 2048**3 / statistics.median(seconds)


def rates(outcomes: list[harness.Outcome]) -> np.ndarray:
    return np.array([outcome.output["images_per_second"] for outcome in outcomes])


def print_rates(job: str, rounds: dict[str, list[harness.Outcome]]) -> None:
    peers = [rates(outcomes) for name, outcomes in rounds.items() if name.startswith("peer")]
    best = max(peers, key=np.median)
    rows = []
    for name, outcomes in rounds.items():
        ratios = rates(outcomes) / best
        rows.append(
            [
                name,
                f"{np.median(rates(outcomes)):,.2f}",
                f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
                f"{max(outcome.peak_gb for outcome in outcomes):.2f} GB",
            ]
        )
    harness.print_table(
        [job, "images/s", "times the peer's best mode", "peak memory of this short job"], rows
    )


def inference_rate(workdir: Path) -> float:
    """Through the public `predict`, from an array of pixels to class names."""
    import vit_jax

    model = vit_jax.load(workdir)
    pixels = np.random.default_rng(0).integers(256, size=(1024, 32, 32, 3), dtype=np.uint8)
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        model.predict(pixels)
        seconds.append(time.perf_counter() - started)
    return len(pixels) / statistics.median(seconds[1:])


if __name__ == "__main__":
    main()
