# %% [markdown]
# # 9. Self-supervised learning, without labels
#
# **Images are cheap, and labels are not. What can a model learn from images alone?** It can
# answer questions whose answers the images themselves hold. That is **self-supervised** learning.
# What we keep of it is not the answers but the features, from which a few labels then go far.
#
# ![SimCLR matches two views; MAE reconstructs hidden patches](diagrams/without_labels.svg)
#
# ## Contrastive learning: which two belong together?
#
# **SimCLR** ([Chen et al. 2020](https://arxiv.org/abs/2002.05709), section 2.1) augments each
# image twice, which gives two **views**. Each view must find its partner among all the views of
# the batch. With $z_i$ its features scaled to length 1, and $z_j$ its partner's, that is the
# cross-entropy of lesson 0:
#
# $$L_i = -\log \frac{\exp(z_i \cdot z_j / \tau)}{\sum_{k \ne i} \exp(z_i \cdot z_k / \tau)}$$
#
# The dot product of two such vectors is their **cosine**, from -1 to 1. Dividing by a small
# **temperature** $\tau$ spreads those out enough to be logits. A loss that pulls partners together
# and pushes the rest apart is called **contrastive**. (The paper and the library first pass the
# features through a small MLP, which is thrown away afterwards. We leave that out.)

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from course import checks, same
from sklearn.datasets import load_digits

from vit_jax.models import ModernViT
from vit_jax.tasks.mae import Mae
from vit_jax.tasks.simclr import Simclr


def contrastive_loss(first: jax.Array, second: jax.Array) -> jax.Array:
    z = jnp.concatenate([first, second])
    z = z / jnp.linalg.norm(z, axis=-1, keepdims=True)
    logits = z @ z.T / 0.2 - 1e9 * jnp.eye(len(z))  # No view may choose itself.
    partners = jnp.roll(jnp.arange(len(z)), len(first))
    return optax.softmax_cross_entropy_with_integer_labels(logits, partners).mean()


pair = tuple(jax.random.normal(jax.random.key(0), (2, 6, 16)))
same(contrastive_loss(*pair), Simclr(temperature=0.2).loss(pair, None)["loss"].mean())

# %% [markdown]
# We make the digits harder: each gets a random position, size and thickness on a larger canvas. Then
# we train lesson 8's kind of ViT, without a head, on two such views of each. It never sees a
# label.

# %%
digits = load_digits()
images = np.pad(np.float32(digits.images / 16), ((0, 0), (2, 2), (2, 2)))[..., None]
sizes = {"patch_size": 2, "width": 32, "depth": 2, "num_heads": 4, "mlp_ratio": 2.0}
vit = ModernViT(num_classes=0, **sizes, pool="mean", positions="relative", patch_overlap=1)
optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, 50, 900))


@jax.vmap
def moved(key: jax.Array, image: jax.Array) -> jax.Array:
    place, size, ink = jax.random.split(key, 3)
    scale = jax.random.uniform(size, (2,), minval=0.75, maxval=1.25)
    shift = 6 * (1 - scale) + jax.random.uniform(place, (2,), minval=-2, maxval=2)
    image = jax.image.scale_and_translate(image, image.shape, (0, 1), scale, shift, "linear")
    return image ** jax.random.uniform(ink, minval=0.5, maxval=2)


def view(key: jax.Array, images: jax.Array) -> jax.Array:
    return moved(jax.random.split(key, len(images)), images)


@jax.jit
def step(params: dict, state: tuple, key: jax.Array, images: jax.Array) -> tuple:
    def loss(params: dict) -> jax.Array:
        views = [view(each, images) for each in jax.random.split(key)]
        return contrastive_loss(*(vit.apply(params, x, train=True) for x in views))

    updates, state = optimizer.update(jax.grad(loss)(params), state, params)
    return optax.apply_updates(params, updates), state


untrained = params = {"params": vit.init(jax.random.key(0), images[:1], train=False)["params"]}
state = optimizer.init(params)
random = np.random.default_rng(0)
for count in range(900):
    batch = images[random.choice(1400, 32, replace=False)]
    params, state = step(params, state, jax.random.key(count), batch)

# %% [markdown]
# ## Did it learn anything?
#
# Now we allow 100 labels. Each held-out image gets the label of the one whose features are
# nearest to its own. That is the **nearest-neighbour accuracy**.

# %%
placed = view(jax.random.key(900), images)
scores = {}
candidates = {
    "pixels": placed.reshape(len(placed), -1),
    "untrained ViT": vit.apply(untrained, placed, train=False),
    "after SimCLR": vit.apply(params, placed, train=False),
}
_, panels = plt.subplots(1, 3, figsize=(9, 3.6), layout="constrained")
order = 1400 + np.argsort(digits.target[1400:], kind="stable")
for axes, (name, features) in zip(panels, candidates.items(), strict=True):
    z = np.array(features - features.mean(axis=0))
    z /= np.linalg.norm(z, axis=-1, keepdims=True)
    nearest = (z[1400:] @ z[:100].T).argmax(axis=-1)
    scores[name] = (digits.target[nearest] == digits.target[1400:]).mean()
    axes.imshow(z[order] @ z[order].T, vmin=0, vmax=0.7)
    axes.set(title=f"{name}: {scores[name]:.0%}", xticks=[], yticks=[], xlabel="sorted by digit")
plt.show()
assert scores["after SimCLR"] > max(scores["pixels"], scores["untrained ViT"]) + 0.15

# %% [markdown]
# Each square shows the cosines between all held-out images. Bright blocks along the diagonal are
# images of one digit, which the model has grouped without being told that digits exist.
#
# ## The masked autoencoder: what is hidden here?
#
# The **masked autoencoder**, or MAE ([He et al. 2022](https://arxiv.org/abs/2111.06377), section
# 3), hides three quarters of the patches. The encoder gets only the others, which makes it cheap. A
# small second Transformer reconstructs the hidden set $H$, and the loss is the squared error between each
# reconstructed patch $\hat{x}_i$ and the true one, $x_i$:
#
# $$L = \frac{1}{|H|} \sum_{i \in H} \mathrm{mean}\left((\hat{x}_i - x_i)^2\right)$$

# %%
true = digits.images[3].reshape(4, 2, 4, 2).swapaxes(1, 2).reshape(16, 4) / 16
hidden = random.permutation(16) >= 4
guess = np.tile(true[~hidden].mean(axis=0), (16, 1))  # A guess that knows nothing of digits.
error = ((guess - true) ** 2)[hidden].mean()
outputs = guess[None], true[None], hidden[None]
same(Mae(normalize_patches=False).loss(outputs, None)["loss"][0], error)

_, panels = plt.subplots(1, 3, figsize=(6.5, 2.5), layout="constrained")
fillings = {"the image": true, "what is shown": np.nan, f"a guess: loss {error:.2f}": guess}
for axes, (title, filling) in zip(panels, fillings.items(), strict=True):
    patches = np.where(hidden[:, None], filling, true).reshape(4, 4, 2, 2)
    axes.imshow(patches.swapaxes(1, 2).reshape(8, 8), cmap="gray_r", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[], facecolor="lightblue")
plt.show()

# %% [markdown]
# To do better than that guess, a model must know what digits look like.
#
# ## Pseudo-labels: a few labels, and guesses for the rest
#
# **Semi-supervised** learning uses both kinds of image at once. The model guesses an unlabelled
# image's class. If it is sure, it is trained to give that answer for a much changed view as well
# ([Sohn et al. 2020](https://arxiv.org/abs/2001.07685), section 2.2). Such a guess is a
# **pseudo-label**.
#
# [Images without labels](../guides/pretrain.md) says which of the three to pick, and how to run it.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** A model could make partners alike by giving all images the same features. That is called
# **collapse**. What is the contrastive loss then, for a batch of so many images?


# %%
def collapsed_loss(images: int) -> float:
    raise NotImplementedError


@checks(collapsed_loss)
def _(answer):
    for n in (2, 48):
        same(answer(n), contrastive_loss(jnp.ones((n, 4)), jnp.ones((n, 4))))


# %% [markdown]
# **2.** From logits `[batch, classes]`, give each image's pseudo-label, or -1 where the best
# class's probability is below `threshold`.


# %%
def pseudo_labels(logits: np.ndarray, threshold: float) -> np.ndarray:
    raise NotImplementedError


@checks(pseudo_labels)
def _(answer):
    same(answer(np.float32([[0, 3, 0], [5, 5, 4], [-2, -9, -9]]), 0.9), [1, -1, 0])
