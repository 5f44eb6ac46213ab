# %% [markdown]
# # 0. From NumPy to a model that learns
#
# **What does it mean for a program to learn to name images?** This lesson answers with the
# smallest model there is, and defines the words that the others use. It assumes only NumPy.
#
# ![An image becomes logits, probabilities and a loss; the gradient flows back](diagrams/learning.svg)
#
# A **model** is a function from an image to an answer. Its **parameters**, or weights, are arrays
# of numbers that decide which function it is. **Training** adjusts them until the answers on some
# example images match those images' **labels**, the known right answers.

# %%
import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from course import checks, draw_table, same
from sklearn.datasets import load_digits

from vit_jax.tasks import Classification

digits = load_digits()  # 1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak, 1998).
pixels = np.float32(digits.data / 16)
labels = digits.target
print(pixels.shape, labels[:10])

_, (left, right) = plt.subplots(1, 2, figsize=(7, 3.6), layout="constrained")
left.imshow(pixels[3].reshape(8, 8), cmap="gray_r")
left.set(title=f"Image 3, whose label is {labels[3]}", xticks=[], yticks=[])
draw_table(right, pixels[3].reshape(8, 8).round(1), "What the model gets")
plt.show()

# %% [markdown]
# To the model an image is only those 64 numbers, in one row.
#
# Models take many images at once. Such a group is a **batch**, and is always an array's first
# axis. **JAX** is NumPy that can differentiate and compile: `jnp` has the functions of `np`, but
# its arrays cannot be changed in place: `a.at[0].add(1)` gives a changed copy.
#
# Each lesson compares what it builds with **the library**, this project's package `vit_jax`. For
# that, `same(a, b)` fails unless two arrays agree. In the exercises, `@checks` tests your answer, and
# gives a hint if it is wrong. You need not read the checks.
#
# ## Logits, softmax and the loss
#
# Our model is one **dense layer**: a matrix $W$, called the kernel, and a vector $b$, the bias. It
# gives a score to each of the ten **classes**, the possible answers. For an image's pixels $x$,
# those scores $z = xW + b$ are the **logits**. The **softmax** makes them positive and makes them
# sum to 1, so they can be read as probabilities. The **loss** is one number for how wrong they are.
# Ours is the **cross-entropy**, which is 0 if the true class $y$ got all the probability:
#
# $$p_i = \frac{e^{z_i}}{\sum_j e^{z_j}}, \qquad L = -\log p_y$$
#
# (Goodfellow, Bengio and Courville 2016, *Deep Learning*, section 6.2.2.3.)


# %%
def softmax(logits: jax.Array) -> jax.Array:
    exps = jnp.exp(logits - logits.max(axis=-1, keepdims=True))  # The shift only avoids overflow.
    return exps / exps.sum(axis=-1, keepdims=True)


def cross_entropy(logits: jax.Array, labels: np.ndarray) -> jax.Array:
    return -jnp.log(softmax(logits)[jnp.arange(len(labels)), labels])


logits = jnp.array([[2.0, 1.0, -1.0]])
print(f"probabilities {softmax(logits)[0]}, loss {cross_entropy(logits, np.array([0]))[0]:.3f}")
theirs = Classification(names=["a", "b", "c"]).loss(logits, jnp.array([[1.0, 0.0, 0.0]]))["loss"]
same(cross_entropy(logits, np.array([0])), theirs)

# %% [markdown]
# ## Flax: `init` and `apply`
#
# **Flax** describes layers as **modules**. A module holds no numbers. It has two methods:
#
# - `init(key, example)` draws the first parameters, and returns them as nested dictionaries. The
#   example only tells it the shapes. The **key** is JAX's seed: one key always draws the same.
# - `apply(variables, inputs)` computes the outputs from those parameters.

# %%
model = nn.Dense(10)
variables = model.init(jax.random.key(0), pixels[:1])
print(jax.tree.map(jnp.shape, variables))  # tree.map visits each array in the dictionaries.

W = variables["params"]["kernel"]
b = variables["params"]["bias"]
same(model.apply(variables, pixels), pixels @ W + b)

# %% [markdown]
# ## The gradient
#
# The **gradient** says, for every parameter, how fast the loss grows with it. Here is one by hand,
# for a model with one pixel $x = 2$, one weight $w = 0.5$, and two classes. Its logits are $wx$ and
# 0, and the first class is the true one.
#
# | step | value | how fast it grows with the one before |
# |---|---|---|
# | $z = wx$ | 1 | $x = 2$ |
# | $p = e^z / (e^z + 1)$ | 0.731 | $p(1 - p) = 0.197$ |
# | $L = -\log p$ | 0.313 | $-1 / p = -1.368$ |
#
# A change in $w$ passes through all three steps, so the rates multiply. That is the **chain rule**,
# and it gives $2 \times 0.197 \times -1.368 = -0.538$. So a larger $w$ lowers the loss. We can
# check that by nudging $w$. `jax.grad` turns a function into one that gives its gradient, by the
# same rule.


# %%
def tiny_loss(w: float) -> jax.Array:
    return cross_entropy(jnp.array([[w * 2, 0.0]]), np.array([0]))[0]


nudged = (tiny_loss(0.51) - tiny_loss(0.49)) / 0.02
print(f"By a nudge: {nudged:.3f}. By jax.grad: {jax.grad(tiny_loss)(0.5):.3f}.")
same(jax.grad(tiny_loss)(0.5), 2 * 0.197 * -1.368, tolerance=2e-3)

# %% [markdown]
# For a dictionary of parameters, `jax.grad` gives a dictionary of the same shapes. **Gradient
# descent** takes a small step against it, again and again. The step's size is the **learning rate**.
# `jax.jit` compiles a function, so that it runs fast. Writing `@jax.jit` above one does the same.
#
# We train on 1,400 images, and **hold out** the others. Only those can show that the model has
# learned digits, and not just these images. **Accuracy** is the fraction that it names rightly.


# %%
def mean_loss(variables: dict) -> jax.Array:
    return cross_entropy(model.apply(variables, pixels[:1400]), labels[:1400]).mean()


@jax.jit
def step(variables: dict) -> dict:
    gradient = jax.grad(mean_loss)(variables)
    return jax.tree.map(lambda value, slope: value - 0.5 * slope, variables, gradient)


losses = []
for _ in range(200):
    losses.append(mean_loss(variables))
    variables = step(variables)
accuracy = (model.apply(variables, pixels[1400:]).argmax(axis=-1) == labels[1400:]).mean()
assert accuracy > 0.85

layout = [["loss"] * 4 + [*"01234"], ["loss"] * 4 + [*"56789"]]
_, panels = plt.subplot_mosaic(layout, figsize=(9, 2.9), layout="constrained")
panels["loss"].plot(losses)
panels["loss"].set(xlabel="step", ylabel="loss", title=f"Held-out accuracy: {accuracy:.0%}")
for digit, column in enumerate(variables["params"]["kernel"].T):
    panels[str(digit)].imshow(column.reshape(8, 8), cmap="PuOr_r", vmin=-1.3, vmax=1.3)
    panels[str(digit)].set(title=digit, xticks=[], yticks=[])
plt.show()

# %% [markdown]
# On the right are the kernel's ten columns, as images. Each has become a rough template of its
# digit: ink on orange raises that logit, and ink on purple lowers it. One template for each class
# cannot recognise a cat, which may be anywhere in the image and in any pose.
# The next lessons build a model that can.
#
# ## Exercises
#
# Replace the `raise` with your code, and run the cell. [Solutions](solutions.md).
#
# **1.** Write `accuracy_of`, from logits `[batch, classes]` and labels `[batch]`.


# %%
def accuracy_of(logits: np.ndarray, labels: np.ndarray) -> float:
    raise NotImplementedError


@checks(accuracy_of)
def _(answer):
    slips = {"That is the count. Take the mean.": 3, "Give a fraction, not a percentage.": 75}
    same(
        answer(np.array([[1, 2], [4, 3], [5, 6], [8, 7]]), np.array([1, 0, 0, 0])),
        0.75,
        slips=slips,
    )


# %% [markdown]
# **2.** The gradient of $L$ with respect to one image's logits is a short formula in $p$ and the
# label's **one-hot** vector, which has a 1 at index $y$ and zeros elsewhere: a row of `np.eye`.
# Find it, and write it without `jax.grad`. Start from $L = \log \sum_j e^{z_j} - z_y$, or compare
# what `jax.grad` gives with `softmax(logits)`.


# %%
def loss_gradient(logits: np.ndarray, label: int) -> np.ndarray:
    raise NotImplementedError


@checks(loss_gradient)
def _(answer):
    z = np.float32([0.5, -1, 2])
    right = jax.grad(lambda z: cross_entropy(z[None], np.array([1]))[0])(z)
    slips = {"The sign is wrong: raising the true logit lowers the loss.": -right}
    slips["Those are the logits. The formula has the probabilities."] = z - np.eye(3)[1]
    same(answer(z, 1), right, slips=slips)


# %% [markdown]
# Next: [1. Attention](1_attention.md).
