"""Whether the patches that a class map ranks highest are the ones that matter.

    python -m benchmarks.class_maps MODEL

Paints some patches of test pictures in the data's mean colour, and prints the mean probability
that is left for the class that the model first gave.
"""

import argparse

import numpy as np

import vit_jax
from benchmarks import harness
from vit_jax import evaluation
from vit_jax.inference.classifier import logits_of
from vit_jax.viz.attention import class_map

SHARES = (1 / 16, 1 / 8, 1 / 4)
RANDOM_DRAWS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pictures", type=int, default=100)
    args = parser.parse_args()
    model, random = vit_jax.load(args.model), np.random.default_rng(0)
    pixels = harness.scored_pixels(model, args.pictures)
    labels, each = logits_of(model, pixels).argmax(-1), np.arange(len(pixels))
    maps = class_map(model, pixels, labels)
    blank = np.uint8(np.round(255 * np.array(model.preprocessing.mean)))

    def left(scores: np.ndarray, share: float) -> np.ndarray:
        ranks = np.argsort(np.argsort(-scores.reshape(len(scores), -1))).reshape(scores.shape)
        patch = np.ones((1, *np.floor_divide(pixels.shape[1:3], scores.shape[1:])), bool)
        hidden = np.kron(ranks < share * scores[0].size, patch)
        logits = logits_of(model, np.where(hidden[..., None], blank, pixels))
        return evaluation.softmax(logits)[each, labels]

    rows = [["none", *[f"{left(maps, 0).mean():.1%}"] * 2, ""]]
    for share in SHARES:
        best = left(maps, share)
        chance = np.mean([left(random.random(maps.shape), share) for _ in range(RANDOM_DRAWS)], 0)
        wins = f"{(best < chance).sum()} of {len(pixels)}"
        rows.append([f"{share:.0%}", f"{best.mean():.1%}", f"{chance.mean():.1%}", wins])
    harness.print_table(
        ["patches hidden", "highest in the map", "at random", "the map's lower it more"], rows
    )


if __name__ == "__main__":
    main()
