"""How far each head of a trained ViT looks, beside the reach of as many 3x3 convolutions.

    python -m benchmarks.attention_distance MODEL

Draws docs/figures/attention_distance.png, from 100 test pictures.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import vit_jax
from benchmarks import harness
from vit_jax.models.specs import token_stride
from vit_jax.viz.attention import image_attention, mean_distance


def main() -> None:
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


if __name__ == "__main__":
    main()
