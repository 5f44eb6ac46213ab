# %% [markdown]
# # 3. From pixels to tokens: the Vision Transformer
#
# **A Transformer reads a list of tokens. How does an image become one?** Attention compares every
# token with every other, so a token for each pixel is too many: an image of 224x224 would need 2.5
# billion scores in each head. The **Vision Transformer**, or ViT, cuts the image into squares,
# called **patches**, and makes a token of each.
#
# ![The whole ViT, from the image to the logits](diagrams/vit.svg)
#
# Each of the $N$ patches $x_i$ is flattened to a row, and multiplied by one shared matrix $E$. That
# is the **patch embedding**. One more token, $x_\text{class}$, is put in front, and a table $P$ of
# positions is added. $E$, $x_\text{class}$ and $P$ are all parameters. With ";" for stacking rows,
# the encoder's input is:
#
# $$X = [\,x_\text{class};\; x_1 E;\; \dots;\; x_N E\,] + P$$
#
# ([Dosovitskiy et al. 2021](https://arxiv.org/abs/2010.11929), *An Image is Worth 16x16 Words*,
# section 3.1, equation 1.) An image is an array `[rows, columns, channels]`, whose channels are
# its red, green and blue. Our digits have only grey.

# %%
import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pieces
from course import checks, same
from sklearn.datasets import load_digits

from vit_jax.models import PRESETS, EncoderBlock, ViT

image = np.float32(load_digits().images[3][..., None] / 16)  # [8, 8, 1]
cells = image.reshape(4, 2, 4, 2)  # [row of patches, row in a patch, column of patches, column]
patches = cells.swapaxes(1, 2).reshape(16, 4)  # Each patch's 2x2 pixels, brought together.

_, (whole, cut, rows) = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
for axes, title in ((whole, "An image"), (cut, "16 patches")):
    axes.imshow(image, cmap="gray_r")
    axes.set(title=title, xticks=[], yticks=[])
for number in range(16):
    row, column = 2 * (number // 4), 2 * (number % 4)
    cut.add_patch(plt.Rectangle((column - 0.5, row - 0.5), 2, 2, fill=False, color="C1"))
    cut.text(column + 0.5, row + 0.5, number, color="C1", ha="center", va="center", weight="bold")
rows.imshow(patches, cmap="gray_r", aspect=0.5)
rows.set(title="A row for each", xticks=[], yticks=range(0, 16, 3))
plt.show()

# %% [markdown]
# ## The patch embedding is a convolution
#
# The library has no such reshaping. It uses a **convolution**, which slides a window over the
# image and multiplies what is in it by the same weights everywhere. Its **stride** is how far the
# window moves each time. When that equals its size, the windows are the patches, and the
# convolution's kernel is $E$ in another shape.

# %%
vit = ViT(num_classes=10, patch_size=2, width=32, depth=2, num_heads=4)
images = jnp.asarray(image[None])
p = vit.init(jax.random.key(0), images, train=False)["params"]

kernel = p["patches"]["kernel"]  # [2, 2, 1, 32]
tokens = patches @ kernel.reshape(4, 32)
convolution = nn.Conv(features=32, kernel_size=(2, 2), strides=(2, 2))
convolved = convolution.apply({"params": p["patches"]}, images)  # [1, 4, 4, 32]
same(convolved.reshape(16, 32), tokens)

# %% [markdown]
# ## The class token, and the whole ViT
#
# The encoder gives a vector for each token, and a classifier needs one for the image. The **class
# token** belongs to no patch. It starts the same for every image, so all that it holds at the end
# was gathered by attention. After one more norm, it is called the image's **features** (equation
# 4). A last dense layer turns those into logits. That layer is called the **head**, and has nothing
# to do with attention's heads.

# %%
x = jnp.concatenate([p["cls_token"], tokens[None]], axis=1) + p["positions"]  # [1, 17, 32]
for index in range(2):
    x = EncoderBlock(num_heads=4).apply({"params": p[f"block_{index}"]}, x, train=False)
features = jax.nn.standardize(x[:, 0], epsilon=1e-6)  # The last LayerNorm: lesson 2's norm.
logits = features @ p["head"]["kernel"]  # Biases start at zero.
same(vit.apply({"params": p}, images, train=False), logits)

# %% [markdown]
# ## Where Mini-ViT's parameters are
#
# Mini-ViT is this project's reference model, for colour images of 32x32. It has patches of 4x4,
# a width of 128, and 4 blocks with 4 heads each. The paper's smallest has 86 million parameters.
# (`jax.eval_shape` gives the shapes that a function would return, and computes nothing.)

# %%
mini = ViT(num_classes=10, **PRESETS["mini"])
shapes = jax.eval_shape(
    lambda: mini.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)), train=False)
)
counts = {
    name: sum(x.size for x in jax.tree.leaves(part)) for name, part in shapes["params"].items()
}
for name, count in counts.items():
    print(f"{name:10} {count:8,}")
assert sum(counts.values()) == 809_354

# %% [markdown]
# The blocks hold 98% of them. The model is `VisionTransformer`, in [`vit.py`](../../vit_jax/models/vit.py).
# `ViT` is its subclass with later papers' options, which are all off by default.
# To follow an image of yours through a trained one, use [`explain`](../reference/looking-inside.md#explain).
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Cut any image into patches, `[patches, size * size * channels]`, row by row. It need not be
# square, and its channels stay as the last axis. In the first cell, `swapaxes(1, 2)` exchanged two
# axes, which brought each patch's rows and columns together.


# %%
def patches_of(pixels: np.ndarray, size: int) -> np.ndarray:
    raise NotImplementedError


@checks(patches_of)
def _(answer):
    pixels = np.arange(4 * 6 * 3).reshape(4, 6, 3)
    cells = [pixels[i : i + 2, j : j + 2].ravel() for i in (0, 2) for j in (0, 2, 4)]
    slips = {pieces.EMBEDDING["strips"]: pixels.reshape(6, 12)}
    slips[pieces.EMBEDDING["columns"]] = np.stack(cells)[[0, 3, 1, 4, 2, 5]]
    same(answer(pixels, 2), np.stack(cells), slips=slips)


# %% [markdown]
# **2.** With `pool="mean"` there is no class token, and the features are the mean of the tokens
# after the last norm. Give the logits from the last block's output `[batch, tokens, width]`.
#
# The check gets that output from the library. With `capture_intermediates=True`, `apply` also
# returns what every layer gave, in a dictionary by the layers' names.


# %%
def mean_pooled_logits(tokens: jax.Array, head_kernel: jax.Array) -> jax.Array:
    raise NotImplementedError


@checks(mean_pooled_logits)
def _(answer):
    other = vit.clone(pool="mean")
    drawn = other.init(jax.random.key(0), images, train=False)
    expected, kept = other.apply(drawn, images, train=False, capture_intermediates=True)
    (last,) = kept["intermediates"]["block_1"]["__call__"]
    head = drawn["params"]["head"]["kernel"]
    slips = {"The last norm is missing.": last.mean(axis=1) @ head}
    slips["The norm comes before the mean."] = jax.nn.standardize(last.mean(axis=1)) @ head
    same(answer(last, head), expected, slips=slips)


# %% [markdown]
# **3. The third piece of your own ViT.** Write the equation at the top of this lesson, from one image
# to its tokens `[1 + patches, width]`. `p["patches"]` is $E$, `p["class"]` is the class token
# `[1, width]`, and `p["positions"]` is $P$. Repeat the lines of exercise 1 in it, stack with `jnp.vstack`,
# and keep your answer: lesson 4 trains it.


# %%
def patch_embedding(p: dict, image: jax.Array, size: int) -> jax.Array:
    raise NotImplementedError


checks(patch_embedding)(pieces.check_embedding)

# %% [markdown]
# Next: [4. Training](4_training.md).
