# %% [markdown]
# # 7. Why CNNs win on small data, and ViTs at scale
#
# **Why does the ViT lose on little data, and when does it win?** Its rival is the **convolutional
# network**, or CNN: a stack of convolutions with small windows, most often 3x3. Between them,
# **pooling** keeps the largest value of each 2x2 square, which halves the grid.
#
# ![A CNN's unit sees a few neighbours; a ViT's token sees everything](diagrams/reach.svg)
#
# A model must get from its data whatever its design does not give it. A CNN is given facts about
# images, called its **inductive bias**, and the ViT almost none ([Dosovitskiy et al.
# 2021](https://arxiv.org/abs/2010.11929), section 3.1). We measure three of them, locality,
# hierarchy and shift equivariance, in a CNN and a ViT before either has been trained. As in
# [lesson 3](3_pixels_to_tokens.md), `capture_intermediates=True` makes `apply` return each layer's output too.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
from course import checks, same
from sklearn.datasets import load_digits

from vit_jax.models import PRESETS, ConvStem, ViT

noise = np.random.default_rng(0).normal(size=(16, 32, 32, 3)).astype("float32")
cnn = ConvStem(channels=(16, 16, 16), residual_layers=(0, 0, 0))  # Three times: 3x3, then pool.
vit = ViT(10, **PRESETS["mini"] | {"width": 32, "depth": 3})
weights = {
    model: jax.jit(model.init, static_argnames="train")(jax.random.key(0), noise, train=False)
    for model in (cnn, vit)
}


def maps(model: ConvStem | ViT, images: jax.Array) -> list[jax.Array]:
    """Each of the three layers' output, as [batch, rows, columns, channels]."""
    _, kept = model.apply(weights[model], images, train=False, capture_intermediates=True)
    name = "stage" if model is cnn else "block"
    outputs = [kept["intermediates"][f"{name}_{n}"]["__call__"][0] for n in range(3)]
    return outputs if model is cnn else [x[:, 1:].reshape(len(x), 8, 8, -1) for x in outputs]


# %% [markdown]
# ## Inductive bias: locality and hierarchy
#
# A **unit** is one number in a layer's output. Its **receptive field** is the pixels that can
# change it: where its gradient is not zero. A layer with windows of $k$ inputs, which lie $s$
# pixels apart, widens the field's side $r$. That $s$ is the product of the earlier layers' strides.
#
# $$r_{l} = r_{l-1} + (k - 1)\,s$$
#
# ([Araujo et al. 2019](https://distill.pub/2019/computing-receptive-fields/), equation 2.) So a
# CNN's first units see a few neighbours (**locality**). Later ones see more, on a coarser grid, and
# can only be built from the earlier ones (**hierarchy**).
#
# We check that by gradients. `jax.grad` takes a function that returns one number. `jax.jacrev` takes
# one that returns several, and gives the gradient of each: here, of one place in each of three layers.

# %%
by_hand = []
field = 1
spacing = 1
for _ in range(3):
    field += (3 - 1) * spacing + (2 - 1) * spacing  # The convolution, then the pool.
    spacing *= 2
    by_hand.append(field)


def influence(model: ConvStem | ViT) -> list[np.ndarray]:
    def centres(images: jax.Array) -> list[jax.Array]:
        return [x[:, x.shape[1] // 2, x.shape[2] // 2].sum() for x in maps(model, images)]

    return [np.abs(slopes).mean(axis=(0, 3)) for slopes in jax.jit(jax.jacrev(centres))(noise)]


sides = {}
_, panels = plt.subplots(2, 3, figsize=(6.5, 4.8), layout="constrained")
for row, (name, model) in zip(panels, (("CNN", cnn), ("ViT", vit)), strict=True):
    for layer, (axes, slopes) in enumerate(zip(row, influence(model), strict=True)):
        sides[name, layer] = side = (slopes > 0).any(axis=0).sum()
        axes.imshow(np.ma.masked_equal(slopes, 0), norm="log")
        axes.set(xticks=[], yticks=[], title=f"{name}, layer {layer}: {side} px")
plt.show()

assert [sides["CNN", layer] for layer in range(3)] == by_hand
assert sides["ViT", 0] == 32

# %% [markdown]
# The ViT's token feels its own patch most, through the residual path. But after a single block it
# depends on every pixel, and on a far patch as much as on a neighbour. Its grid never gets coarser.
#
# Training does not undo that reach. Here is how far from its query each head of Mini-ViT looks on
# average, before and after its run on photographs. The heads look nearer than even attention would,
# but they did not learn that: [our initial values](../results/recipes.md#mini-vit-on-cifar-10) favour near
# patches. Training moves them by about 2 pixels at most, and outwards. From the first layer on they look
# 9 to 12 pixels away, as no small convolution can.
#
# ![Each head's mean attention distance](../figures/attention_distance.png)
#
# ## Shift equivariance
#
# A convolution uses the same weights everywhere, so moving its input moves its output. That is
# **shift equivariance**:
#
# $$f(\mathrm{shift}(x)) = \mathrm{shift}(f(x))$$
#
# The mean of its output over all positions should then not change when a digit moves. We slide one
# across a blank image, and measure that change against the change to another digit.

# %%
digits = load_digits().images / 16


def image(digit: np.ndarray, shift: int) -> np.ndarray:
    canvas = np.zeros((32, 32, 3), "float32")
    canvas[12:20, 8 + shift : 16 + shift] = digit[..., None]
    return canvas


shifts = range(9)
images = np.stack([*(image(digits[3], shift) for shift in shifts), image(digits[4], 0)])
changes = {}
_, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
for name, model in (("CNN", cnn), ("ViT", vit)):
    means = jax.jit(maps, static_argnums=0)(model, images)[0].mean(axis=(1, 2))
    distances = np.linalg.norm(means - means[0], axis=1)
    changes[name] = distances[:-1] / distances[-1]
    axes.plot(shifts, changes[name], "o-", label=f"{name}, first layer")
axes.axhline(1, color="grey", linestyle="--", label="another digit")
axes.set(xlabel="shift in pixels", ylabel="change in the mean feature")
axes.legend(fontsize="small")
plt.show()

assert changes["CNN"][::2].max() < 1e-4
assert changes["ViT"][1::2].min() > changes["CNN"].max()

# %% [markdown]
# The CNN does not change at all for an even shift. An odd one moves pixels across its pooling's
# borders, and always changes it by the same amount. For the ViT, a shift of one pixel puts every
# value under another weight of the patch projection. A shift by whole patches, 4 or 8 pixels, gives
# the same tokens. But other positions are then added to them, so the curve does not come down.
#
# ## What that costs
#
# **Compute** is the arithmetic that training takes, counted in TFLOP: trillions of operations. With
# equal compute, this is what the missing facts cost on CIFAR-10, a set of 32x32 photographs in ten
# classes. Each model is trained for 20 epochs or more at each size, with one seed.
#
# ![Accuracy against the number of training images](../figures/data_hunger.png)
#
# The ViT is 7 to 9 points behind at every size. Read across, it needs 2 to 3 times as many images to
# reach the CNN's accuracy. That is its **hunger for data**. The gap does not close here: 50,000 images
# are still few.
#
# Smaller patches lose less to a shift, but there are more of them. With $n$ tokens of width $w$, a
# block takes $12 n w^2$ multiplications in its layers and $2 n^2 w$ in attention. Halving the patch
# makes the first 4 times larger, and the second 16 times. So time and memory grow much faster than
# accuracy on `val`, the held-out images:
#
# ![Accuracy, time and memory against the number of patches](../figures/patch_sizes.png)
#
# ## When the ViT wins
#
# The three facts are only nearly true: a far patch can matter, and so can a thing's position. A model
# that is free of them does better in the end, if it has the data to find out when they hold. There
# are four ways to get there. Each has a **config**, one of this project's files of settings. The CNN's
# is `resnet`.
#
# | give the ViT | by | config |
# |---|---|---|
# | examples of the facts | strong augmentation, and a CNN's answers as labels | `distill`, `deit` |
# | the facts themselves | convolutions before the tokens | `hybrid`, `modern_hybrid` |
# | the facts as a start that it may unlearn | [relative positions](8_positions.md) | `modern_vit` |
# | someone else's data | **pretraining**: a start from weights learned on more | `linear_probe` |
#
# ![Each config's accuracy, with its training compute](../figures/compute.png)
#
# The largest step in this figure is none of the four. `mini_vit_tuned` is `mini_vit` with another
# **recipe**, or way of training, and that alone adds 10 points. So compare two architectures only
# when both have a good recipe.
#
# With all 50,000 images, the hybrids end level with the CNN. So does `modern_vit`, which
# changes several things at once. [Added one by one](../results/studies.md#the-parts-of-todays-vits), in shorter
# runs of one seed, relative positions give a fifth of its gain, and a narrower, deeper shape gives the
# most. `speedrun` goes on from there, with pooled patches and more tuning than the CNN had. (`distill` and
# `sprint` are low because their runs are short.) With a tenth of the labels, a pretrained ViT [beats every model in
# this figure](../results/own-images.md#transfer-to-5000-cifar-10-images).
#
# A contest at that scale is beyond a laptop, so here we rely on the paper (sections 4.3 and 4.4).
# Pretrained on 9 million images, its ViTs lose to CNNs of like cost. From 90 million on they win,
# and on 300 million they need 2 to 4 times less compute for the same accuracy.
#
# [Results](../results.md) has our figures, and the command that drew each of these images.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Give the receptive field of any stack of layers, each a pair of window and stride.


# %%
def receptive_field(layers: list[tuple[int, int]]) -> int:
    raise NotImplementedError


@checks(receptive_field)
def _(answer):
    same([answer([(3, 1), (2, 2)] * n) for n in (1, 2, 3)], [sides["CNN", n] for n in range(3)])
    same(answer([(16, 16), (3, 1)]), 48)


# %% [markdown]
# **2.** Attention is often called the costly part. From how many tokens on does it take at least as
# many multiplications as the rest of a block? The paper's ViT-Base has 197 tokens of width 768.


# %%
def tokens_at_which_attention_dominates(width: int) -> int:
    raise NotImplementedError


@checks(tokens_at_which_attention_dominates)
def _(answer):
    for d in (128, 768):
        same(answer(d), next(n for n in range(1, 10**4) if 2 * n * n * d >= 12 * n * d * d))
