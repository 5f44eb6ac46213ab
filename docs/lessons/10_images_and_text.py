# %% [markdown]
# # 10. CLIP: images and text in one space
#
# **A head knows only the classes that it was trained on. How can a model name something new?** By
# reading the name. **CLIP** ([Radford et al. 2021](https://arxiv.org/abs/2103.00020), section 2.3)
# trains two models, called **towers**. One is a ViT. The other is the same stack of blocks, whose
# tokens stand for words. Both end in a vector of the same width.
#
# ![Two towers, and the table of their cosines](diagrams/two_towers.svg)
#
# The loss is the contrastive one of [lesson 9](9_without_labels.md), with an image's caption as
# its partner. Let $u_i$ be image $i$'s vector and $v_j$ caption $j$'s, both of length 1. Each
# image must pick its caption, and each caption its image:
#
# $$s_{ij} = u_i \cdot v_j / \tau, \qquad
#   L_i = -\frac{1}{2} \left(\log \frac{e^{s_{ii}}}{\sum_j e^{s_{ij}}}
#   + \log \frac{e^{s_{ii}}}{\sum_j e^{s_{ji}}}\right)$$
#
# We put the digits on coloured paper, and give each a caption such as "red three". Three of the 30
# captions, with all their images, are kept out of training.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from course import checks, same
from sklearn.datasets import load_digits

from vit_jax.models import ViT
from vit_jax.models.text_tower import TextTower, ZeroShot

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDS += ["red", "green", "blue"]
captions = np.array([[10 + colour, digit] for colour in range(3) for digit in range(10)])
names = [" ".join(WORDS[word] for word in caption) for caption in captions]
unseen = [names.index(name) for name in ("red three", "green seven", "blue zero")]

digits = load_digits()
random = np.random.default_rng(0)
colours = random.integers(3, size=len(digits.target))
ink = digits.images[..., None] / 16
paper = 0.3 * np.eye(3)[colours][:, None, None]
images = np.float32(np.maximum(ink, paper))
caption_of = 10 * colours + digits.target
allowed = np.flatnonzero(~np.isin(caption_of, unseen))

# %% [markdown]
# A word enters the text tower as its number, which picks a row of a learned table.

# %%
image_tower = ViT(num_classes=0, patch_size=4, width=48, depth=2, num_heads=4)
blocks = {"width": 32, "depth": 1, "num_heads": 2, "mlp_ratio": 2.0, "activation": "gelu"}
text_tower = TextTower(len(WORDS), **blocks, norm_eps=1e-6, projection=48, causal=True)
optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 2e-3, 50, 600))


def unit(vectors: jax.Array) -> jax.Array:
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def read(params: dict, words: jax.Array) -> jax.Array:
    last = jnp.ones(len(words), int)  # The second word's token stands for the caption.
    return unit(text_tower.apply({"params": params["text"]}, words, last))


def cosines(params: dict, images: jax.Array, words: jax.Array) -> jax.Array:
    seen = image_tower.apply({"params": params["image"]}, images, train=False)
    return unit(seen) @ read(params, words).T


def loss(params: dict, images: jax.Array, words: jax.Array) -> jax.Array:
    scores = cosines(params, images, words) / 0.2
    partners = jnp.arange(len(images))
    choose = optax.softmax_cross_entropy_with_integer_labels
    return (choose(scores, partners) + choose(scores.T, partners)).mean() / 2


@jax.jit
def step(params: dict, state: tuple, images: jax.Array, words: jax.Array) -> tuple:
    updates, state = optimizer.update(jax.grad(loss)(params, images, words), state, params)
    return optax.apply_updates(params, updates), state


key = jax.random.key(0)
params = {
    "image": image_tower.init(key, images[:1], train=False)["params"],
    "text": text_tower.init(key, captions[:1], np.array([1]))["params"],
}
state = optimizer.init(params)
for _ in range(600):
    rows = random.choice(allowed, 48, replace=False)
    params, state = step(params, state, images[rows], captions[caption_of[rows]])

# %% [markdown]
# ## Zero-shot
#
# To name an image, compare it with each candidate caption, and take the nearest. For a class of
# which no image was ever seen, that is **zero-shot** classification. Each row below is an image
# of one of the three unseen captions.

# %%
new = np.concatenate([np.flatnonzero(caption_of == each) for each in unseen])
table = cosines(params, images[new], captions)
right = (table.argmax(axis=-1) == caption_of[new]).mean()

_, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
plt.colorbar(axes.imshow(table, aspect="auto", interpolation="nearest"), label="cosine")
axes.set_xticks(range(30), names, rotation=90)
axes.set_yticks(np.array([1, 3, 5]) * len(new) / 6, [names[each] for each in unseen])
axes.set_title(f"{right:.0%} get their own caption. Guessing gives 3%, and the colour alone 10%.")
plt.show()
assert right > 0.2

# %% [markdown]
# The colour is easy, and leaves ten captions to guess among, so 10% is the figure to beat. The model
# met "red" and "three" only apart, and puts such words together well above that. Trained on
# hundreds of millions of captions from the web, the same idea names nearly anything.
#
# The captions' vectors do just what a head's columns do. So the library makes an ordinary
# classifier of them, which is how [`predict --labels`](../reference/predicting.md#predict) works:

# %%
head = {"kernel": read(params, captions).T, "bias": jnp.zeros(30)}
variables = {"params": {"tower": params["image"], "head": head}}
same(ZeroShot(image_tower, 30).apply(variables, images[new], train=False), table)

# %% [markdown]
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** The same table searches images by text. From cosines `[images, captions]`, give the
# numbers of the `count` images that fit one caption best, the best first.


# %%
def best_images(cosines: np.ndarray, caption: int, count: int) -> np.ndarray:
    raise NotImplementedError


@checks(best_images)
def _(answer):
    same(answer(np.array([[0.9, 0.1], [0.2, 0.5], [0.3, -0.7], [0.0, 0.8]]), 1, 3), [3, 1, 0])


# %% [markdown]
# **2.** **SigLIP** ([Zhai et al. 2023](https://arxiv.org/abs/2303.15343), section 3.2) needs no
# softmax over the batch. It asks of each pair alone whether it matches: the loss is
# $\log(1 + e^{-y_{ij} s_{ij}})$, with $y_{ij} = 1$ on the diagonal and -1 elsewhere. Give its sum
# over all pairs, divided by the number of images.


# %%
def siglip_loss(scores: np.ndarray) -> float:
    raise NotImplementedError


@checks(siglip_loss)
def _(answer):
    scores = np.float32([[2, -1, 0], [1, 3, -2], [0, 1, -1]])
    same(answer(scores), optax.sigmoid_binary_cross_entropy(scores, np.eye(3)).sum() / 3)
