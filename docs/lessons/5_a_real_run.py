# %% [markdown]
# # 5. Reading a real run
#
# **What did Mini-ViT learn from real photographs, and why did it learn no more?** This lesson follows
# [lesson 4](4_training.md). It opens a finished run of the same model, larger, on **CIFAR-10**: 50,000
# training and 10,000 test photographs of 32x32 pixels, in ten classes (Krizhevsky, Nair and Hinton).
# The run's log and weights are beside this file. To make your own takes about an hour:
#
# ```bash
# python main.py --config=configs/mini_vit.py --workdir=/tmp/vit
# ```
#
# ## The curves

# %%
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from course import HERE, checks, same
from flax.traverse_util import unflatten_dict
from PIL import Image
from sklearn.datasets import load_sample_image

from vit_jax.models import PRESETS, ViT

log = [json.loads(line) for line in (HERE / "mini_vit/metrics.jsonl").read_text().splitlines()]
_, panels = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
for axes, score in zip(panels, ("loss", "accuracy"), strict=True):
    for split, style in (("train", {"linewidth": 0.7}), ("test", {"marker": "o"})):
        points = [(x["epoch"], x[f"{split}_{score}"]) for x in log if f"{split}_{score}" in x]
        axes.plot(*zip(*points, strict=True), label=split, **style)
    axes.set(xlabel="epoch", title=score)
    axes.legend()
plt.show()
print(f"Test accuracy at the end: {points[-1][1]:.2%}")

# %% [markdown]
# For ten epochs the two curves run together. Then they part: the model goes on gaining on its training
# images, and gains less on new ones. That is **overfitting**. It is learning what is true only of those
# 50,000 photographs. (The spikes are means over the few steps that are left at an epoch's end.)
#
# | | training accuracy | test accuracy | gap |
# |---|---|---|---|
# | the project's reference description of Mini-ViT | 80.23% | 71.68% | 8.6 points |
# | this run | 78.55% | 75.64% | 2.9 points |
#
# Our training accuracy is on images that were shifted and mirrored at random. That **augmentation**
# makes them harder to learn by heart, and it makes the gap look smaller than it is. The reference leaves
# the initial values open, and [ours are worth several points](../results/recipes.md#mini-vit-on-cifar-10).
#
# ## Three causes
#
# Why does a model of 809,354 parameters stop there? A **CNN**, or convolutional network, is a stack of
# lesson 3's convolutions, and [one of that size](../results/recipes.md#recipes-on-cifar-10) passes 92%.
#
# 1. **It has almost no inductive bias**, which is knowledge built in before training. Beyond its
#    patches, nothing in it says that near pixels belong together, or that a cat is a cat wherever it
#    sits. It must learn both from examples. [Lesson 7](7_why_cnns_win.md) measures this.
# 2. **It has only 64 tokens.** The paper's ViT has 196, on images of 224x224. Ours sees a bird as a
#    handful of patches, which leaves attention little to relate. [Fewer patches do worse, and more
#    cost much more](../results/studies.md#the-number-of-patches).
# 3. **It has no pretraining.** The paper's ViTs first train on 14 to 300 million other images. A
#    pretrained ViT [reaches 96% here with a tenth of the labels](../results/own-images.md#transfer-to-5000-cifar-10-images).
#
# None of these is a ceiling by itself. With the same 64 tokens and no other data, a better **recipe**,
# or choice of start, augmentation, optimiser and schedule, adds 10 points, and [today's parts](8_positions.md) add 6 more.
#
# ## What it learned
#
# **Attention.** Here is where the class token looks in each block, as the mean of the heads. The
# photograph comes with scikit-learn (by danielbuechele, CC BY 2.0). No class fits it, but attention is
# computed all the same.

# %%
stored = {name: np.float32(x) for name, x in np.load(HERE / "mini_vit/weights.npz").items()}
variables = {"params": unflatten_dict(stored, sep="/")["params"]}
vit = ViT(num_classes=10, **PRESETS["mini"])

photo = np.asarray(Image.fromarray(load_sample_image("flower.jpg")[:, 106:533]).resize((32, 32)))
images = jnp.asarray((photo[None] / 255 - stored["mean"]) / stored["std"])  # As in training.
_, kept = vit.apply(variables, images, train=False, mutable="intermediates")
weights = [kept["intermediates"][f"block_{n}"]["attn"]["attention"][0][0] for n in range(4)]

_, panels = plt.subplots(
    1, 5, figsize=(9, 2.1), layout="constrained", subplot_kw={"xticks": [], "yticks": []}
)
panels[0].imshow(photo)
for block, axes in enumerate(panels[1:]):
    axes.imshow(weights[block][:, 0, 1:].mean(axis=0).reshape(8, 8), vmin=0)  # Token 0's row.
    axes.set_title(f"block {block}")
plt.show()

# %% [markdown]
# Each block reads other patches, and none reads them all alike. Block 2 reads the flower's middle,
# and block 3 its rim. On CIFAR-10's own test images, shown here with the model's answers, the maps are
# patchy. The class token has to gather evidence, and nothing asks it to outline the object.
#
# ![Eight test images, and the last block's attention](../figures/mini_vit_attention.png)
#
# **Positions.** Each tile below belongs to one patch, and shows how like its position is to that of
# every other patch. The measure is the **cosine**, which is 1 for two vectors that point the same way.
# A figure of trained weights proves nothing without the untrained ones, so we draw both, and their difference.


# %%
def mosaic(tiles: np.ndarray, columns: int, gap: float) -> np.ndarray:
    tiles = np.pad(
        tiles, [(0, 0), (0, 1), (0, 1), *[(0, 0)] * (tiles.ndim - 3)], constant_values=gap
    )
    return np.vstack([np.hstack(tiles[n : n + columns]) for n in range(0, len(tiles), columns)])


def side_by_side(name: str, draw, height: float) -> None:
    first = stored[f"first/{name}"]
    last = stored[f"params/{name}"]
    shown = {"Untrained": first, "Trained": last, "What training added": last - first}
    _, panels = plt.subplots(1, 3, figsize=(9, height), layout="constrained")
    for axes, (title, values) in zip(panels, shown.items(), strict=True):
        axes.imshow(draw(values))
        axes.set_title(title)
        axes.axis("off")
    plt.show()
    print(f"Training changed them by {np.linalg.norm(last - first) / np.linalg.norm(first):.0%}.")


def cosines(table: np.ndarray) -> np.ndarray:
    unit = table[0, 1:] / np.linalg.norm(table[0, 1:], axis=1, keepdims=True)
    return mosaic((unit @ unit.T).reshape(64, 8, 8), 8, gap=np.nan)


side_by_side("positions", cosines, 3.3)

# %% [markdown]
# Each position is most like its neighbours, and the grid of the image shows. But the model did not
# learn that. Our table starts from sine waves along the rows and columns ([lesson 8](8_positions.md)), and training
# hardly moves it. The paper's starts at random, and learns a like pattern from millions of images
# (their figure 7). On CIFAR-10, [a random start costs several points](../results/recipes.md#mini-vit-on-cifar-10) in short runs.
#
# **Patch filters.** The patch embedding answers most strongly to some patterns of 4x4 pixels. These are
# the strongest 16, its **principal components**, which `np.linalg.svd` finds.


# %%
def filters(kernel: np.ndarray) -> np.ndarray:
    patterns = np.linalg.svd(kernel.reshape(48, -1))[0].T[:16]
    shown = 0.5 + 0.5 * patterns / np.abs(patterns).max(axis=1, keepdims=True)
    return mosaic(shown.reshape(16, 4, 4, 3), 4, gap=1)


side_by_side("patches/kernel", filters, 3)

# %% [markdown]
# The trained filters still look like their random start, since 20 epochs move them only a little.
# What training added has a clear form: first brightness and colour, then smooth changes from side to side
# and from top to bottom. Those are the simplest edge detectors.
#
# ## Three choices in the model
#
# **Dropout** ([Srivastava et al. 2014](https://jmlr.org/papers/v15/srivastava14a.html)) is a cure for
# overfitting. In training it sets a random fraction of a layer's outputs to 0, so that the model cannot
# lean on any one of them. It scales the others up, which keeps their mean. In evaluation it does
# nothing, and that is why our modules take `train`. Mini-ViT has it on the attention weights and
# after each layer of the MLP, at a rate of 0 unless you set `model.dropout`.

# %%
dropped = nn.Dropout(0.2).apply({}, jnp.ones(10_000), deterministic=False, rngs=jax.random.key(0))
print(dropped[:10], f"The mean is {dropped.mean():.2f}.")
same(np.unique(dropped), [0, 1 / 0.8])

# %% [markdown]
# **The class token** comes from BERT ([Devlin et al. 2019](https://arxiv.org/abs/1810.04805)), a
# Transformer for text, which puts a token `[CLS]` before each sentence to classify it. The ViT's authors
# changed that model as little as they could. The mean of the patches does as well, if its learning rate is
# tuned (their appendix D.3).
#
# **The head.** For pretraining, the paper's head is an MLP like that of lesson 2. On a smaller data set it
# gives way to one dense, or linear, layer (section 3.1). The MLP pays where there are thousands of classes
# and millions of images. With ten classes and little data it adds weights to overfit with, and the blocks
# have MLPs enough. That is the usual reasoning, and we have not measured it. `model.head=mlp` lets you.
#
# ## Strengths and weaknesses
#
# | | what we measured | |
# |---|---|---|
# | **Strength: scale.** It keeps gaining from more data, and one pretrained model serves many tasks | [A pretrained ViT with a head trained on 250 labels](../results/pretraining.md#the-number-of-labels) beats training from scratch with 4,000 | [use one](../guides/classify-your-images.md) |
# | **Strength: global attention.** Any patch can read any other, from the first block on | [The first block's heads look 9 to 12 pixels away](../results/studies.md#inside-a-trained-model) on average, where a 3x3 convolution reaches its neighbours | [lesson 7](7_why_cnns_win.md) |
# | **Strength: simplicity.** One block, repeated, serves images and text alike | You wrote it, and [the same blocks translate](../results/translation.md) | [lesson 6](6_decoder.md) |
# | **Weakness: quadratic cost.** Twice the side is 4 times the tokens, and 16 times the scores | [Time and memory against the tokens](../results/speed.md#the-cost-of-attention) | the cures are attention in blocks, and windows: [lesson 12](12_cost_of_attention.md) |
# | **Weakness: hunger for data.** It must learn what a CNN is given | [The gap to a CNN, by the number of images](../results/studies.md#the-amount-of-data) | the cures are a better recipe, convolutions, learning from a CNN's answers, and pretraining: lessons [7](7_why_cnns_win.md) and [9](9_without_labels.md) |
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Write dropout for training. `keep` has been drawn already: it is true for each number that stays.


# %%
def dropout(x: np.ndarray, keep: np.ndarray, rate: float) -> np.ndarray:
    raise NotImplementedError


@checks(dropout)
def _(answer):
    keep = np.array(dropped > 0)
    slips = {"The numbers that stay must be scaled up, to keep the mean.": keep}
    slips["Divide by the fraction that stays, and not by the rate."] = keep / 0.2
    same(answer(np.ones(10_000), keep, 0.2), dropped, slips=slips)


# %% [markdown]
# **2.** How far does a head look? Give the distance from a query to its keys, weighted by `weights`
# `[queries, keys]`, as a mean over the queries. `coords` `[patches, 2]` has each patch's row and column.


# %%
def mean_distance(weights: np.ndarray, coords: np.ndarray) -> float:
    raise NotImplementedError


@checks(mean_distance)
def _(answer):
    slips = {"Take the mean over the queries, and not the sum.": 3.5}
    slips["A distance is the root of the summed squares."] = 8.75
    same(answer(np.array([[0.5, 0.5], [0.2, 0.8]]), np.array([[0, 0], [3, 4]])), 1.75, slips=slips)
