"""The time and memory of whole commands."""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import vit_jax
from benchmarks import harness


def sprint() -> None:
    """How much sooner `sprint` reaches the reference's accuracy than the peer ends its 20 epochs.

        python -m benchmarks.commands sprint --peer-python=PYTHON_WITH_TORCH

    Each time is of the whole command, with the test evaluation. The first run has empty caches, and
    a seed that no later run shares. The peer is timed in its best mode right after each run.
    """
    parser = harness.parser_with_peer(sprint.__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-mode", help="its best mode, if that is known already")
    args = parser.parse_args()

    time_peer = functools.partial(harness.peer_training_seconds, args.peer_python)
    best = args.peer_mode or min(harness.peer_modes(), key=time_peer)
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANNOTATED_VIT_CACHE"] = cache
        for seed in (args.seeds, *range(args.seeds)):
            run = harness.train("sprint", {"seed": seed})
            peer_seconds = time_peer(best)
            row = [seed, "warm" if rows else "empty", f"{run.output['test_accuracy']:.2%}"]
            row += [f"{run.seconds:.1f} s", f"{peer_seconds:,.0f} s"]
            rows.append([*row, f"{peer_seconds / run.seconds:.0f}"])
    print(harness.machine(), end="\n\n")
    peer = f"the peer's 20 epochs ({best})"
    harness.print_table(["seed", "caches", "test accuracy", "time", peer, "times sooner"], rows)


def probe() -> None:
    """`linear_probe` on 5,000 CIFAR-10 images, with its features in each precision.

        python -m benchmarks.commands probe float32 int8

    The time is of the whole command, with empty caches and the test evaluation. Only the backbone's
    download is left out, if it has been fetched before.
    """
    rows = []
    for precision in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as cache:
            overrides = {"data.train_limit": 5000, "transfer.precision": precision}
            run = harness.train("linear_probe", overrides, ANNOTATED_VIT_CACHE=cache)
        accuracy = f"{run.output['test_accuracy']:.2%}"
        rows.append([precision, accuracy, f"{run.seconds:,.0f} s", f"{run.peak_gb:.2f} GB"])
    print(harness.machine(), end="\n\n")
    harness.print_table(["features", "test accuracy", "time", "peak memory"], rows)


SIDE = 128
# A model so small that the data decides the time.
CONFIG = {
    "data.image_size": SIDE,
    "model.patch_size": 32,
    "model.depth": 1,
    "train.epochs": 1,
    "train.batch_size": 100,
    "runtime.tensorboard": False,
}


def streaming() -> None:
    """Memory and time of one streamed epoch, with some images and with ten times as many.

    python -m benchmarks.commands streaming
    """
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (2_500, 25_000):
            folder = harness.noise_folder(Path(scratch, str(count)), count + 20, SIDE)
            for stream in ("always", "never"):
                overrides = CONFIG | {"data.source": folder, "runtime.stream": stream}
                run = harness.train("mini_vit", overrides, ANNOTATED_VIT_CACHE=f"{folder}-{stream}")
                rate = f"{run.output['images_per_second']:,.0f}"
                rows.append(
                    [f"{count:,}", stream, f"{run.peak_gb:.2f} GB", f"{run.seconds:.0f} s", rate]
                )
    print(harness.machine(), end="\n\n")
    harness.print_table(
        ["images", "`runtime.stream`", "peak memory", "whole command", "images/s"], rows
    )


BEAMS = (1, 5)
ROUNDS = 3


def decoding() -> None:
    """Sentences a second with and without the key-value cache, once everything is compiled.

    python -m benchmarks.commands decoding MODEL SENTENCES_FILE
    """
    parser = argparse.ArgumentParser(description=decoding.__doc__)
    parser.add_argument("model")
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--limit", type=int, default=200)
    args = parser.parse_args()
    model = vit_jax.load(args.model)
    lines = args.sentences.read_text(encoding="utf-8-sig").splitlines()[: args.limit]
    encoded = [model.tokenizer.encode(line) for line in lines]
    rates = defaultdict(list)
    for _, beam, cached in itertools.product(range(1 + ROUNDS), BEAMS, (True, False)):
        started = time.perf_counter()
        model.search(encoded, beam, use_cache=cached)
        rates[beam, cached].append(len(lines) / (time.perf_counter() - started))
    medians = {key: f"{statistics.median(values[1:]):.1f}" for key, values in rates.items()}
    harness.print_table(
        ["beam", "sentences/s with the cache", "without"],
        [[beam, medians[beam, True], medians[beam, False]] for beam in BEAMS],
    )


def sweep() -> None:
    """Ten `quickstart` trials as one sweep, and as ten commands, with warm caches.

    python -m benchmarks.commands sweep
    """
    rates = (0.001, 0.002)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ANNOTATED_VIT_CACHE"] = f"{scratch}/cache"
        harness.train("quickstart", {"data.score_test": False})
        vary = f"--vary=optimizer.learning_rate={','.join(map(str, rates))}"
        flags = ["--config=quickstart", f"--workdir={scratch}/sweep", vary, "--seeds=5"]
        trials = [
            {"data.score_test": False, "optimizer.learning_rate": rate, "seed": seed}
            for rate in rates
            for seed in range(5)
        ]
        apart = sum(harness.train("quickstart", trial).seconds for trial in trials[:5])
        started = time.perf_counter()
        subprocess.run([*harness.MAIN, "sweep", *flags], check=True, capture_output=True)
        together = time.perf_counter() - started
        apart += sum(harness.train("quickstart", trial).seconds for trial in trials[5:])
    print(harness.machine(), end="\n\n")
    row = [f"{apart:.0f} s", f"{together:.0f} s", f"{together / apart:.2f}"]
    harness.print_table(["ten commands", "one sweep", "ratio"], [row])


if __name__ == "__main__":
    harness.choose(sprint, probe, streaming, decoding, sweep)
