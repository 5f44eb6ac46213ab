"""Sentences a second with and without the key-value cache, once everything is compiled.

python -m benchmarks.decoding MODEL SENTENCES_FILE
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from pathlib import Path

import vit_jax
from benchmarks import harness

BEAMS, ROUNDS = (1, 5), 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--limit", type=int, default=200)
    args = parser.parse_args()
    model = vit_jax.load(args.model)
    lines = args.sentences.read_text(encoding="utf-8-sig").splitlines()[: args.limit]
    encoded, rates = [model.tokenizer.encode(line) for line in lines], defaultdict(list)
    for _, beam, cached in itertools.product(range(1 + ROUNDS), BEAMS, (True, False)):
        started = time.perf_counter()
        model.search(encoded, beam, use_cache=cached)
        rates[beam, cached].append(len(lines) / (time.perf_counter() - started))
    medians = {key: f"{statistics.median(values[1:]):.1f}" for key, values in rates.items()}
    harness.print_table(
        ["beam", "sentences/s with the cache", "without"],
        [[beam, medians[beam, True], medians[beam, False]] for beam in BEAMS],
    )


if __name__ == "__main__":
    main()
