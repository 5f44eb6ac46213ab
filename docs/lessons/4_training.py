# %% [markdown]
# # 4. Training: the whole ViT in 100 lines
#
# **Can we now write all of it ourselves, and make it learn?** The next three cells are a complete
# ViT and its training loop in Flax. They use nothing of this project. In the exercises you then
# join your own pieces from lessons 1, 2 and 3, and train those.
#
# ![The loop: a batch, augmentation, the loss, its gradient, an update](diagrams/loop.svg)
#
# ## The model
#
# A Flax module is a class whose fields are its settings. Under `@nn.compact`, its `__call__` makes
# layers where it uses them, and `self.param` makes a parameter. `einsum` is a product that names
# its axes: `b` for batch, `q` for query, `k` for key, `h` for head, and `d` for a head's channels.
# It sums over any that the result lacks.

# %%
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits


class Attention(nn.Module):  # Lesson 1.
    heads: int

    @nn.compact
    def __call__(self, x):
        batch, tokens, width = x.shape
        query, key, value = (
            nn.Dense(width, name=name)(x).reshape(batch, tokens, self.heads, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), value)
        return nn.Dense(width, name="out")(mixed.reshape(x.shape))


class Mlp(nn.Module):  # Lesson 2.
    @nn.compact
    def __call__(self, x):
        wide = nn.gelu(nn.Dense(4 * x.shape[-1], name="expand")(x), approximate=False)
        return nn.Dense(x.shape[-1], name="project")(wide)


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        x = x + Attention(self.heads, name="attn")(nn.LayerNorm(name="attn_norm")(x))
        return x + Mlp(name="mlp")(nn.LayerNorm(name="mlp_norm")(x))


class ViT(nn.Module):  # Lesson 3.
    classes: int = 10
    patch: int = 4
    width: int = 48
    depth: int = 2
    heads: int = 4
    positions: bool = True

    @nn.compact
    def __call__(self, images):
        window = (self.patch, self.patch)
        x = nn.Conv(self.width, window, strides=window, name="patches")(images)
        x = x.reshape(len(x), -1, self.width)
        token = self.param("cls_token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        if self.positions:
            x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for index in range(self.depth):
            x = Block(self.heads, name=f"block_{index}")(x)
        return nn.Dense(self.classes, name="head")(nn.LayerNorm(name="norm")(x)[:, 0])


# %% [markdown]
# ## The step: AdamW, weight decay and the learning rate schedule
#
# Lesson 0 took plain steps against the gradient. A Transformer needs three refinements. The package
# **Optax** has them ready.
#
# - Each step looks at a random batch, and not at all the data. A pass over all of it is an
#   **epoch**.
# - The rule for the update is the **optimiser**. Ours is **AdamW** ([Loshchilov and Hutter
#   2019](https://arxiv.org/abs/1711.05101), algorithm 2). It keeps running means $m$ of the
#   gradient and $v$ of its square, so that every parameter $\theta$ moves at about the same pace.
#   **Weight decay** $\lambda$ also pulls each toward 0. The means are the optimiser's `state`.
#   Leaving out two small corrections:
#
# $$\theta \leftarrow \theta - \eta_t \left(\frac{m}{\sqrt{v}} + \lambda\,\theta\right)$$
#
# - The learning rate $\eta_t$ follows a **schedule**. It rises during a **warm-up**, while $m$ and
#   $v$ rest on few gradients. It then falls along a cosine, so that the last steps can settle.
#
# **Augmentation** changes each image at random in a way that keeps its label. A digit moved by a
# pixel is the same digit, but its patches are all different, and a ViT has to be shown that.
# `shifted` does it for one image. `jax.vmap` makes of that a function for a batch, by running it on
# each row of its arguments.

# %%
EPOCHS = 60
BATCH = 50
TRAINING = 1400
steps = EPOCHS * TRAINING // BATCH
learning_rate = optax.warmup_cosine_decay_schedule(
    0, 3e-3, warmup_steps=steps // 10, decay_steps=steps
)
model = ViT()
optimizer = optax.adamw(learning_rate, weight_decay=0.05)


def shifted(key, image):
    top, left = jax.random.randint(key, (2,), 0, 3)
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)))
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)  # A slice, under jit.


def loss_of(params, images, labels):
    logits = model.apply(params, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def step(params, state, key, images, labels):
    images = jax.vmap(shifted)(jax.random.split(key, len(images)), images)
    loss, gradient = jax.value_and_grad(loss_of)(params, images, labels)  # Both at once.
    updates, state = optimizer.update(gradient, state, params)
    return optax.apply_updates(params, updates), state, loss


@jax.jit
def accuracy(params, images, labels):
    return (model.apply(params, images).argmax(axis=-1) == labels).mean()


# %% [markdown]
# ## The loop

# %%
digits = load_digits()
images = np.float32(digits.images[..., None] / 16)
labels = digits.target
train = (images[:TRAINING], labels[:TRAINING])
held_out = (images[TRAINING:], labels[TRAINING:])

key = jax.random.key(0)
random = np.random.default_rng(0)
params = jax.jit(model.init)(key, images[:1])
state = optimizer.init(params)
losses = []
accuracies = []
for _ in range(EPOCHS):
    for rows in random.permutation(TRAINING).reshape(-1, BATCH):
        step_key = jax.random.fold_in(key, len(losses))  # Another key for each step.
        params, state, loss = step(params, state, step_key, images[rows], labels[rows])
        losses.append(loss)
    accuracies.append((accuracy(params, *train), accuracy(params, *held_out)))
print("Accuracy: {:.1%} on the training images, {:.1%} held out.".format(*accuracies[-1]))

# %% [markdown]
# ## It is the library's model
#
# The layers have the library's names, so our trained parameters fit its `ViT`, and give the same
# logits there.

# %%
import matplotlib.pyplot as plt
import pieces
from course import checks, same

import vit_jax

theirs = vit_jax.models.ViT(num_classes=10, patch_size=4, width=48, depth=2, num_heads=4)
same(theirs.apply(params, jnp.asarray(images), train=False), model.apply(params, images))
assert accuracies[-1][1] > 0.9

_, panels = plt.subplots(1, 3, figsize=(10, 2.8), layout="constrained")
panels[0].plot(learning_rate(np.arange(steps)))
panels[0].set(xlabel="step", title="Learning rate")
panels[1].plot(np.array(losses), linewidth=0.5)
panels[1].set(xlabel="step", title="Each batch's loss")
panels[2].plot(np.array(accuracies), label=["training", "held out"])
panels[2].set(xlabel="epoch", title="Accuracy", ylim=(0.6, 1))
panels[2].legend()
plt.show()

# %% [markdown]
# The gap between the two accuracies is **overfitting**: the model has learned these images, and
# not only the digits. Augmentation, weight decay and more data all narrow it.
#
# ## Do the positions matter?
#
# With patches of 4x4 a digit has only four, and what is in each may give away its corner. So we
# set a task in which nothing can. Two digits lie side by side, each is one patch,
# and the model must name the left one.


# %%
def pairs(first: int, end: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    left, right = random.integers(first, end, (2, count))
    return np.concatenate([images[left], images[right]], axis=2), labels[left]


def accuracy_on_pairs(model: ViT) -> float:
    @jax.jit
    def step(params, state, images, labels):
        def loss_of(params):
            logits = model.apply(params, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = optimizer.update(jax.grad(loss_of)(params), state, params)
        return optax.apply_updates(params, updates), state

    test_images, test_labels = pairs(TRAINING, len(images), 1000)
    params = jax.jit(model.init)(key, test_images[:1])
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state, *pairs(0, TRAINING, BATCH))
    return (jax.jit(model.apply)(params, test_images).argmax(axis=-1) == test_labels).mean()


knowing, blind = (accuracy_on_pairs(ViT(patch=8, depth=1, positions=x)) for x in (True, False))
print(f"With positions: {knowing:.0%}. Without: {blind:.0%}.")
assert knowing > 0.8 and blind < 0.6

# %% [markdown]
# Without positions the model reads both digits, and cannot know which is which. However long it
# trains, it can expect no more than 55%: a guess between the two, which are the same digit in a
# tenth of the pairs.
#
# ## From these 100 lines to the library
#
# [`examples/minimal.py`](../../examples/minimal.py) is the next size up: one file that trains Mini-ViT
# on CIFAR-10. The library has the same parts again, and adds what a long run needs. You need this
# table only when you read the library.
#
# | here | in the library | what it adds |
# |---|---|---|
# | `load_digits()`, `train`, `held_out` | `load_dataset`, which [`build.py`](../../vit_jax/training/build.py) calls | folders, tables and TFDS, and splits that stay fixed |
# | `ViT()` | `new_model`, also in `build.py` | models of your own, and better initial values |
# | `learning_rate`, `optax.adamw` | `warmup_cosine` and `adamw`, in [`optimizer.py`](../../vit_jax/training/optimizer.py) | clipping, and no weight decay on biases and norms |
# | `step` | `train_step`, in [`step.py`](../../vit_jax/training/step.py) | many devices, and micro-batches |
# | `shifted` | `objective.augment`, in that step | flips and stronger augmentations |
# | `loss_of` | `total_loss`, which calls the `loss` in [`classification.py`](../../vit_jax/tasks/classification.py) | other objectives |
# | `model.init`, `optimizer.init` | `experiment.step.initial_state`, in [`train.py`](../../vit_jax/training/train.py) | resuming from a checkpoint |
# | the two `for` lines | `for batch in ...`, in that file's `loop` | a batch that follows from the seed and the step |
# | `accuracy` | `experiment.evaluate`, in the loop | scores on each held-out split |
# | `losses.append` | `callback.on_log` and `saver.save`, in the loop | curves, TensorBoard and checkpoints |
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Write the decay: a cosine from its crest to its trough, rescaled to fall from 1 at step
# `warmup` to 0 at step `total`.


# %%
def cosine_decay(step: np.ndarray, warmup: int, total: int) -> np.ndarray:
    raise NotImplementedError


@checks(cosine_decay)
def _(answer):
    from vit_jax.training.optimizer import schedule

    t = np.arange(391, 20 * 391)  # Mini-ViT has 20 epochs of 391 steps, and warms up for one.
    right = schedule(vit_jax.load_config("mini_vit"), 391)(t)
    slips = {"That cosine falls to -1. Rescale it to end at 0.": 2 * right - 1}
    slips["Count the steps from the end of the warm-up."] = (1 + np.cos(np.pi * t / 7820)) / 2
    same(answer(t, 391, 20 * 391), right, slips=slips)


# %% [markdown]
# **2.** **Label smoothing** keeps a model from growing too sure. Its target gives `1 - smoothing` to
# the true class, and spreads `smoothing` over all the classes. The loss is $-\sum_i t_i \log p_i$ for
# that target $t$. Write it for each image of a batch.


# %%
def smoothed_loss(logits: jax.Array, labels: np.ndarray, smoothing: float) -> jax.Array:
    raise NotImplementedError


@checks(smoothed_loss)
def _(answer):
    from vit_jax.tasks import Classification

    logits = model.apply(params, images[:4])
    task = Classification(names=list("0123456789"), label_smoothing=0.1)
    right = task.loss(logits, jnp.eye(10)[labels[:4]])["loss"]
    plain = optax.softmax_cross_entropy_with_integer_labels(logits, labels[:4])
    slips = {"Give a loss for each image, and not their mean.": right.mean()}
    slips["That is the plain loss. Every class needs its part of the smoothing."] = plain
    same(answer(logits, labels[:4], 0.1), right, slips=slips)


# %% [markdown]
# ### Your own ViT
#
# **3.** Paste your three pieces here, from lessons [1](1_attention.md), [2](2_encoder.md) and
# [3](3_pixels_to_tokens.md). Then join them, from one digit `[8, 8, 1]` to its ten logits:
#
# - Embed it with `p`, in patches of 4.
# - Send it through each `block` in the list `p["blocks"]`, with 4 heads. A block's dictionary has the
#   matrices of both its attention and its MLP, so give it to `encoder_block` as its `p`. Its `attend` is
#   a function of the normalised tokens `y`, which runs your attention on `y` with the same dictionary.
#   Write it as `lambda y: ...`.
# - Take row 0 of the last block's output, which is what the class token has become. Normalise it with
#   `jax.nn.standardize`, and multiply it by the matrix `p["head"]`.


# %%
# Paste multi_head_attention, encoder_block and patch_embedding here.


def your_vit(p: dict, image: jax.Array) -> jax.Array:
    raise NotImplementedError


checks(your_vit)(pieces.check_vit)

# %% [markdown]
# **4.** Write the training step, which returns the new parameters and the optimiser's new state.
# `model(p, image)` gives one image's logits, so `jax.vmap(model, in_axes=(None, 0))(p, images)` gives
# the batch's: the `None` shares `p` among the images. The loss is the batch's mean cross-entropy.
# `optimizer.update(gradient, state, p)` gives the updates and the new state, and
# `optax.apply_updates(p, updates)` the new parameters. Do not put `@jax.jit` above it: a compiled
# function takes only arrays, and `model` is none.


# %%
def your_step(p: dict, state, images, labels, model, optimizer) -> tuple:
    raise NotImplementedError


checks(your_step)(pieces.check_step)

# %% [markdown]
# **5.** Train your ViT with your step for 20 epochs, in batches of 50, and return its parameters. First
# make `optimizer = optax.adamw(1e-3)` and `state = optimizer.init(p)`. To compile the step, fix its last
# two arguments: `step = jax.jit(lambda *given: your_step(*given, your_vit, optimizer))`. Each step is
# then `p, state = step(p, state, images[rows], labels[rows])`, with no key.


# %%
def your_training(p: dict, images: np.ndarray, labels: np.ndarray) -> dict:
    raise NotImplementedError


@checks(your_training)
def _(answer):
    trained = answer(pieces.first_params(), *train)
    assert isinstance(trained, dict), "Return the parameters alone."
    guesses = jax.jit(jax.vmap(pieces.vit, (None, 0)))(trained, held_out[0]).argmax(axis=-1)
    score = (guesses == held_out[1]).mean()
    print(f"Your ViT names {score:.0%} of the held-out digits.")
    assert score > 0.3, "That is little more than guessing. Does each step get the last one's p?"
    assert score > 0.85, "It has begun to learn. Give it more steps, and all of the images."


# %% [markdown]
# You have now written a whole Vision Transformer, and trained it.
#
# Next: [5. Reading a real run](5_a_real_run.md).
