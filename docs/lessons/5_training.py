# %% [markdown]
# # 5. Training: the whole ViT in 100 lines
#
# **Can we now write all of it ourselves, and make it learn?** The next three cells are a complete
# ViT and its training loop. They use nothing of this project.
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


class ViT(nn.Module):  # Lesson 4.
    classes: int = 10
    patch: int = 4
    width: int = 48
    depth: int = 2
    heads: int = 4

    @nn.compact
    def __call__(self, images):
        window = (self.patch, self.patch)
        x = nn.Conv(self.width, window, strides=window, name="patches")(images)
        x = x.reshape(len(x), -1, self.width)
        token = self.param("cls_token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for index in range(self.depth):
            x = Block(self.heads, name=f"block_{index}")(x)
        return nn.Dense(self.classes, name="head")(nn.LayerNorm(name="norm")(x)[:, 0])


# %% [markdown]
# ## The step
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

# %%
EPOCHS, BATCH, TRAINING = 60, 50, 1400
steps = EPOCHS * TRAINING // BATCH
learning_rate = optax.warmup_cosine_decay_schedule(
    0, 3e-3, warmup_steps=steps // 10, decay_steps=steps
)
model, optimizer = ViT(), optax.adamw(learning_rate, weight_decay=0.05)


def shifted(key, image):
    top, left = jax.random.randint(key, (2,), 0, 3)
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)))
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)  # A slice, under jit.


def loss_of(params, images, labels):
    logits = model.apply(params, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def step(params, state, key, images, labels):
    images = jax.vmap(shifted)(jax.random.split(key, len(images)), images)  # vmap: for each.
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
images, labels = np.float32(digits.images[..., None] / 16), digits.target
train, held_out = (images[:TRAINING], labels[:TRAINING]), (images[TRAINING:], labels[TRAINING:])

key, random = jax.random.key(0), np.random.default_rng(0)
params = jax.jit(model.init)(key, images[:1])
state, losses, accuracies = optimizer.init(params), [], []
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
# Here is the project's Mini-ViT on CIFAR-10, a set of 32x32 photographs
# ([how it was made](../results.md#mini-vit-on-cifar-10)). Its training curve is over augmented
# images, which are harder, so it understates the gap.
#
# ![Mini-ViT's loss and accuracy](../figures/mini_vit_curves.png)
#
# ## From these 100 lines to the library
#
# [`training/train.py`](../../vit_jax/training/train.py) has the same parts. Its comments number
# them, and it adds only what a long run needs.
#
# | here | in `train.py` | what it adds |
# |---|---|---|
# | `load_digits()`, `train`, `held_out` | 1. `load_dataset` | folders, tables and TFDS, and splits that stay fixed |
# | `ViT()` | 2. `build_model` | pretrained weights, and models of your own |
# | `learning_rate`, `optax.adamw` | 3. `build_optimizer` | other optimisers, and frozen layers |
# | `step` | 3. [`train_step`](../../vit_jax/training/step.py) | many devices, and micro-batches |
# | `shifted`, `loss_of` | `augment` and `task`, which the step is given | [other objectives](../../vit_jax/tasks/task.py) |
# | `model.init`, `optimizer.init` | 4. `run.restore`, `initial_state` | resuming from a checkpoint |
# | the two `for` lines | 5. `for batch in ...` | a batch that follows from the seed and the step |
# | `accuracy` | 6. `evaluate_state` | keeping the best weights, and stopping early |
# | `losses.append` | 7. `run.log`, `run.save` | curves, TensorBoard and checkpoints |
#
# ## Exercises
#
# [Solutions](solutions.md). Afterwards, take the augmentation or the positions out of the first
# three cells, run only those again, and see what each was worth.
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
    same(answer(t, 391, 20 * 391), schedule(vit_jax.load_config("mini_vit"), 391)(t))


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
    same(answer(logits, labels[:4], 0.1), task.loss(logits, jnp.eye(10)[labels[:4]])["loss"])
