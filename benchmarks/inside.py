"""What a trained model attends to, and how far its class maps can be trusted."""

import argparse
import dataclasses
import shutil
import sys
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax

import vit_jax
from benchmarks import harness
from vit_jax.inference.evidence import evidence_in
from vit_jax.training.build import prepare
from vit_jax.viz.attention import image_attention, mean_distance, patch_tokens, traced
from vit_jax.viz.figures import show


def distance() -> None:
    """How far each head of a ViT looks, before its run's first step and after its last.

        python -m benchmarks.inside distance WORKDIR

    Draws docs/figures/attention_distance.png, from 100 test images.
    """
    model = vit_jax.load(sys.argv[1])
    pixels = harness.scored_pixels(model, 100)
    stride = model.module.patch_stride
    found = {}
    for name, weights in (("trained", model.weights), ("untrained", first_weights(model))):
        model.weights = weights
        maps = image_attention(model, pixels)
        found[name] = np.mean([mean_distance(each, stride) for each in maps], axis=0)
    even = dataclasses.replace(maps[0], weights=np.ones_like(maps[0].weights))
    even = mean_distance(even, stride).mean()
    (depth, heads) = found["trained"].shape
    places = (np.arange(depth)[:, None] + np.linspace(-0.24, 0.24, heads)).ravel()
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.vlines(places, *(x.ravel() for x in found.values()), color="grey", linewidth=0.8)
    axes.plot(
        places, found["untrained"].ravel(), "C1o", fillstyle="none", label="a head, untrained"
    )
    axes.plot(places, found["trained"].ravel(), "C0o", label="trained")
    axes.axhline(even, color="grey", linestyle="--", label="all patches alike")
    axes.set(xlabel="layer", ylabel="mean distance in pixels", xticks=range(depth), ylim=(0, 20))
    figure.legend(loc="outside upper center", ncols=3, fontsize="small", frameon=False)
    figure.savefig(harness.FIGURES / "attention_distance.png", dpi=110)
    print({name: x.round(1).tolist() for name, x in found.items()}, f"evenly: {even:.1f}")


def first_weights(model: Any) -> dict[str, np.ndarray]:
    return jax.device_get(prepare(model.metadata.as_config()).step.initial_state().weights())


def for_the_course() -> None:
    """Keeps what lesson 5 reads of a `mini_vit` run, and draws its attention on test images.

    python -m benchmarks.inside for_the_course WORKDIR
    """
    model = vit_jax.load(sys.argv[1])
    folder = harness.ROOT / "docs/lessons/mini_vit"
    folder.mkdir(exist_ok=True)
    shutil.copyfile(model.folder / "metrics.jsonl", folder / "metrics.jsonl")
    shutil.copyfile(model.folder / "curves.png", harness.FIGURES / "mini_vit_curves.png")
    first = first_weights(model)
    fit = model.preprocessing
    arrays = {f"first/{n}": first[f"params/{n}"] for n in ("positions", "patches/kernel")}
    arrays |= model.weights | {"mean": fit.mean, "std": fit.std}
    np.savez_compressed(folder / "weights.npz", **{n: np.float16(x) for n, x in arrays.items()})

    pixels = harness.scored_pixels(model, 8)
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    columns = zip(figure.subplots(2, 8).T, pixels, image_attention(model, pixels), strict=True)
    for (top, bottom), image, seen in columns:
        show(top, image, model.predict(image).labels[0])
        show(bottom, seen.on_grid(seen.weights[-1].mean(axis=0)), vmin=0)
    figure.savefig(harness.FIGURES / "mini_vit_attention.png", dpi=100)


FRACTIONS = (1 / 16, 1 / 8, 1 / 4)
RANDOM_DRAWS = 5


def integrated_gradients(model: Any, pixels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The usual rival (Sundararajan et al. 2017), as the tokens fade in over 16 steps."""

    @jax.jit
    def one(image: jax.Array, label: jax.Array) -> jax.Array:
        images = model.preprocessing.normalize(image[None])
        real, blank = (traced(model, model.variables, x)["first"] for x in (images, 0 * images))

        def lead(tokens: jax.Array) -> jax.Array:
            logits = traced(model, model.variables, images, {"first": tokens})["outputs"][0]
            return logits[label] - jax.nn.logsumexp(logits.at[label].set(-np.inf))

        fractions = (np.arange(16) + 0.5) / 16
        slopes = jax.lax.map(
            lambda fraction: jax.grad(lead)(blank + fraction * (real - blank)), fractions
        )
        return (slopes.mean(axis=0) * (real - blank)).sum(axis=-1)[0]

    return np.stack(list(map(one, pixels, labels)))[:, patch_tokens(model)]


def deletion() -> None:
    """Whether the patches that a class map ranks highest are the ones that matter.

        python -m benchmarks.inside deletion MODEL

    Masks some patches of test images with the data's mean colour, and prints the mean probability
    that is left for the class that the model first gave.
    """
    parser = argparse.ArgumentParser(description=deletion.__doc__)
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=100)
    args = parser.parse_args()
    model = vit_jax.load(args.model)
    random = np.random.default_rng(0)
    # The first 100 are left out, since the method was chosen on them.
    pixels = harness.scored_pixels(model, 100 + args.images)[100:]
    labels = model.outputs(pixels).argmax(-1)
    each = np.arange(len(pixels))
    ours = np.stack([evidence_in(model, x).maps[n] for x, n in zip(pixels, labels, strict=True)])
    maps = {"ours": ours, "integrated gradients": integrated_gradients(model, pixels, labels)}
    blank = np.uint8(np.round(255 * np.array(model.preprocessing.mean)))

    def left(scores: np.ndarray, fraction: float) -> np.ndarray:
        ranks = np.argsort(np.argsort(-scores.reshape(len(scores), -1))).reshape(scores.shape)
        patch = np.ones((1, *np.floor_divide(pixels.shape[1:3], scores.shape[1:])), bool)
        hidden = np.kron(ranks < fraction * scores[0].size, patch)
        logits = model.outputs(np.where(hidden[..., None], blank, pixels))
        return softmax(logits, axis=-1)[each, labels]

    rows = [["none", *[f"{left(ours, 0).mean():.1%}"] * 3, ""]]
    for fraction in FRACTIONS:
        found = [left(scores, fraction) for scores in maps.values()]
        found += [
            np.mean([left(random.random(ours.shape), fraction) for _ in range(RANDOM_DRAWS)], 0)
        ]
        gaps = 100 * (found[0] - found[1])
        margin = 1.96 * gaps.std(ddof=1) / len(gaps) ** 0.5
        means = [f"{x.mean():.1%}" for x in found]
        rows.append([f"{fraction:.0%}", *means, f"{gaps.mean():+.1f} ± {margin:.1f}"])
    harness.print_table(["patches hidden", *maps, "at random", "ours less theirs, 95%"], rows)
    for name, scores in maps.items():
        print(f"{name}: {np.maximum(-scores, 0).sum() / np.abs(scores).sum():.0%} is against")


if __name__ == "__main__":
    harness.choose(distance, deletion, for_the_course)
