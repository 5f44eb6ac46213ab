# %% [markdown]
# # 13. Which heads does a ViT need?
#
# **A trained ViT has many heads. Does each do something, and which ones carry the answer?** A picture
# of attention cannot say, since a head may look somewhere and be ignored. To find out, we change what
# a head gives, and watch the answer. This lesson needs lesson [3](3_pixels_to_tokens.md).
#
# We train a small ViT on the digits, with 2 blocks of 4 heads.

# %%
import itertools
import tempfile

import jax
import matplotlib.pyplot as plt
import numpy as np
from course import checks, draw_table, same
from sklearn.datasets import load_digits

import vit_jax

digits = load_digits()
images = np.uint8(digits.images[..., None] * 15)
labels = digits.target
keys = {"train.epochs": 30, "train.eval_every_epochs": 0, "runtime.tensorboard": False}
data = {"train": (images[:1400], labels[:1400]), "val": (images[1400:], labels[1400:])}
with tempfile.TemporaryDirectory() as workdir:
    vit_jax.train(vit_jax.load_config("quickstart", keys), workdir, data=data)
    model = vit_jax.load(workdir)
images, labels = data["val"]

# %% [markdown]
# What a layer gives is an **activation**. A loaded model gives each by its name. This one is what the
# heads of the first block give, before `out` mixes them:

# %%
NAMES = ["block_0/attn/heads", "block_1/attn/heads"]
clean = model.activations(images, [*NAMES, "outputs"])
print(clean[NAMES[0]].shape)  # [images, tokens, heads, head_dim]

# %% [markdown]
# ## Ablation: take a head away
#
# **Ablation** replaces an activation by one that says nothing about the image. Zeros would do, but the
# later layers have never met them. A head's mean over all images is the milder choice (Wang et al.
# 2022, [arXiv:2211.00593](https://arxiv.org/abs/2211.00593)).
#
# `model.replacing` swaps activations while it is open. We compile one function in which a table
# `[blocks, heads]` says which heads to swap, and for what.

# %%
normalised = model.preprocessing.normalize(np.stack([model.prepare(x) for x in images]))


@jax.jit
def logits_with(swapped: jax.Array, others: list[jax.Array], inputs: jax.Array) -> jax.Array:
    def swap(block: int):
        return lambda x: jax.numpy.where(swapped[block][:, None], others[block], x)

    with model.replacing({name: swap(block) for block, name in enumerate(NAMES)}):
        return model.module.apply(model.variables, inputs, train=False)


def accuracy_without(off: np.ndarray) -> float:
    means = [clean[name].mean(axis=0) for name in NAMES]
    return float((logits_with(off, means, normalised).argmax(axis=-1) == labels).mean())


each = np.eye(8, dtype=bool).reshape(8, 2, 4)  # Eight tables, each with one head.
whole = accuracy_without(np.zeros((2, 4), bool))
lost = np.array([whole - accuracy_without(head) for head in each])
same(whole, (clean["outputs"].argmax(axis=-1) == labels).mean())

# %% [markdown]
# One at a time can mislead. If two heads do the same job, neither is missed until both are gone. With
# eight heads we can try all 256 sets, and find the best of each size.

# %%
sets = np.array(list(itertools.product([False, True], repeat=8))).reshape(-1, 2, 4)
scores = np.array([accuracy_without(off) for off in sets])
left_on = 8 - sets.sum(axis=(1, 2))
best = [scores[left_on == count].max() for count in range(9)]

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
draw_table(
    left, (100 * lost).round(1).reshape(2, 4), "Points lost without one head", "block", "head"
)
right.plot(left_on, scores, ".", alpha=0.3, label="a set")
right.plot(best, "o-", label="the best")
right.set(xlabel="heads left on", ylabel="held-out accuracy")
right.legend()
plt.show()
needed = next(count for count in range(9) if best[count] >= whole - 0.02)
print(f"All 8 heads give {whole:.0%}. The best {needed} come within 2 points of that.")
assert whole > 0.85 and best[0] < 0.15

# %% [markdown]
# With no head the model can only guess, since attention is the class token's only way to the patches.
# The best set was picked on the images that score it, so its score is a little high.
#
# ## Patching: give a head another image's activation
#
# Ablation asks what is needed. **Activation patching** asks what is enough (Meng et al. 2022,
# [arXiv:2202.05262](https://arxiv.org/abs/2202.05262)). We run the model on a wrong digit, but give one
# head what it had for the right one. Let $d$ be the right digit's logit less the wrong one's. The head
# **restores** this fraction of it:
#
# $$\frac{d_\text{patched} - d_\text{wrong}}{d_\text{right} - d_\text{wrong}}$$

# %%
wrong = np.roll(np.arange(len(labels)), 1)
rows = np.arange(len(labels))


def lead(swapped: np.ndarray, inputs: jax.Array) -> float:
    logits = logits_with(swapped, [clean[name] for name in NAMES], inputs)
    return float((logits[rows, labels] - logits[rows, labels[wrong]]).mean())


none = np.zeros((2, 4), bool)
low = lead(none, normalised[wrong])
high = lead(none, normalised)
restored = np.array([(lead(head, normalised[wrong]) - low) / (high - low) for head in each])
same(lead(~none, normalised[wrong]), high, tolerance=1e-3)  # All the heads together restore it all.

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
draw_table(left, restored.reshape(2, 4), "Fraction that one head restores", "block", "head")
for block in range(2):
    right.plot(
        100 * lost.reshape(2, 4)[block], restored.reshape(2, 4)[block], "o", label=f"block {block}"
    )
right.set(xlabel="points lost by ablation", ylabel="fraction restored by patching")
right.legend()
plt.show()

# %% [markdown]
# The two measures ask different things, so they need not rank the heads alike. A head can carry much
# of the answer and still not be missed, if others carry it too. All of this is of one small model and
# one seed. Another seed gives the jobs to other heads.
#
# For your own model, `with model.without_heads({"block_0/attn": [1, 3]})` switches heads off in
# `predict` and `evaluate`. [From Python](../reference/looking-inside.md#activations) lists every name.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** With 144 heads, as in ViT-Base, there are too many sets to try. Write the greedy way: take
# away, one after another, the head whose loss costs least. `score(off)` takes a list of the heads that
# are off. Return all `count` heads, in the order in which they go.


# %%
def pruning_order(score, count: int) -> list[int]:
    raise NotImplementedError


@checks(pruning_order)
def _(answer):
    def score(off):  # Heads 0 and 2 do the same job.
        return 10 - 2 * (1 in off) - 0.5 * (2 in off) - 6 * ({0, 2} <= set(off))

    slips = {"That ranks each head alone. Score them again after each one goes.": [0, 2, 1]}
    same(answer(score, 3), [0, 1, 2], slips=slips)
