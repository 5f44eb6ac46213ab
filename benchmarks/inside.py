"""What a trained model attends to, and how far its class maps can be trusted."""

import argparse
import sys

import numpy as np
from matplotlib.figure import Figure

import vit_jax
from benchmarks import harness
from vit_jax.inference.classifier import logits_of
from vit_jax.models.specs import token_stride
from vit_jax.tasks.classification import softmax
from vit_jax.viz.attention import class_map, image_attention, mean_distance


def distance() -> None:
    """How far each head of a trained ViT looks, beside the reach of as many 3x3 convolutions.

        python -m benchmarks.inside distance MODEL

    Draws docs/figures/attention_distance.png, from 100 test pictures.
    """
    model = vit_jax.load(sys.argv[1])
    maps = image_attention(model, harness.scored_pixels(model, 100))
    distances = np.mean([mean_distance(each, token_stride(model.module)) for each in maps], axis=0)
    layers = np.arange(len(distances))
    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots()
    heads = np.repeat(layers, distances.shape[1])
    axes.plot(heads, distances.ravel(), "o", alpha=0.7, label="a head's mean distance")
    axes.plot(layers, (layers + 1) * 2**0.5, "s--", label="the farthest that 3x3 layers reach")
    axes.set(xlabel="layer", ylabel="pixels", xticks=layers, ylim=(0, None))
    figure.legend(loc="outside upper center", ncols=2, fontsize="small", frameon=False)
    figure.savefig(harness.FIGURES / "attention_distance.png", dpi=110)
    print(distances.round(1))


SHARES = (1 / 16, 1 / 8, 1 / 4)
RANDOM_DRAWS = 5


def deletion() -> None:
    """Whether the patches that a class map ranks highest are the ones that matter.

        python -m benchmarks.inside deletion MODEL

    Paints some patches of test pictures in the data's mean colour, and prints the mean probability
    that is left for the class that the model first gave.
    """
    parser = argparse.ArgumentParser(description=deletion.__doc__)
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
        return softmax(logits)[each, labels]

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
    harness.choose(distance, deletion)
