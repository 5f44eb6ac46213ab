# %% [markdown]
# # 12. The cost of attention
#
# **Every token looks at every other. What happens when an image has thousands of them?** Double an
# image's side, and it has 4 times the patches and 16 times the pairs. This lesson needs
# [lesson 1](1_attention.md), and builds two cures: one saves memory, and the other saves work.
#
# With $N$ tokens of width $w$, a block's dense layers take $24 N w^2$ operations, and its attention
# $4 N^2 w$. So attention's part of the work is $N / (N + 6w)$. Its scores also take $N^2$ numbers
# for each head. For DINOv2-S, with patches of 14 pixels, a width of 384 and 6 heads:

# %%
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from course import checks, same

from vit_jax.models import Windows
from vit_jax.models.attention import attention_weights
from vit_jax.runtime.kernels import blockwise

for side in (224, 518, 1036):
    count = (side // 14) ** 2
    part = count / (count + 6 * 384)
    megabytes = 6 * count**2 * 4 / 1e6
    print(f"{side:5} px: {count:5} tokens, {part:.0%} of the work, {megabytes:4.0f} MB of scores")

# %% [markdown]
# ## The running softmax of FlashAttention
#
# A query's output is a weighted mean. With $s_k$ for its score with key $k$, and any number $m$:
#
# $$\text{output} = \frac{\sum_k e^{s_k - m}\,v_k}{\sum_k e^{s_k - m}}$$
#
# The $m$ cancels. We take the largest score, so that no exponential overflows. Both sums can be
# added up a few keys at a time, and those scores then forgotten. Only the largest score is not
# known in advance. So we keep the largest so far, and when a larger one comes, we shrink both sums
# by $e^{m_\text{old} - m_\text{new}}$
# ([Rabe and Staats 2021](https://arxiv.org/abs/2112.05682), sections 2 and 3).

# %%
query, key, value = np.random.default_rng(0).normal(size=(3, 144, 16)).astype("float32")


def running_attention(query, key, value, block):
    largest = np.full((len(query), 1), -np.inf)
    total = 0
    output = 0
    for start in range(0, len(key), block):
        scores = query @ key[start : start + block].T / 16**0.5  # [queries, block]
        new = np.maximum(largest, scores.max(axis=1, keepdims=True))
        shrink = np.exp(largest - new)
        exps = np.exp(scores - new)
        total = shrink * total + exps.sum(axis=1, keepdims=True)
        output = shrink * output + exps @ value[start : start + block]
        largest = new
    return output / total


def library(query, key, value, mask=None):
    """The model's own equation. Its arrays are [batch, tokens, heads, head_dim]."""
    return jnp.einsum("bhqk,bkhd->bqhd", attention_weights(query, key, mask), value)


heads = [jnp.asarray(x)[None, :, None] for x in (query, key, value)]
same(running_attention(query, key, value, block=10), library(*heads)[0, :, 0])
same(running_attention(query, key, value, block=10), blockwise.attention(*heads, None)[0, :, 0])

# %% [markdown]
# It is exact, and never holds more than a block of scores. It does no less arithmetic, but a block
# stays in the processor's cache, and that makes it faster. On a GPU the same idea is called
# FlashAttention. [Our kernel](../../vit_jax/runtime/kernels/blockwise.py) also cuts up the queries,
# and is used by itself for long sequences.
#
# ## Window attention
#
# To do less arithmetic, we must compare fewer pairs. Most of what a patch needs is near it. So cut
# the grid of patches into windows, and let each attend only within itself
# ([Li et al. 2022](https://arxiv.org/abs/2203.16527), section 3). That takes two reshapes: each
# window becomes one more example of a batch, and attention itself does not change.


# %%
def to_windows(x, rows, columns, side):  # [rows * columns, width] -> [windows, side * side, width]
    x = x.reshape(rows // side, side, columns // side, side, -1).swapaxes(1, 2)
    return x.reshape(-1, side * side, x.shape[-1])


def from_windows(x, rows, columns, side):
    x = x.reshape(rows // side, columns // side, side, side, -1).swapaxes(1, 2)
    return x.reshape(rows * columns, -1)


cut = [to_windows(x, 12, 12, 4) for x in (query, key, value)]  # 9 windows of 16 patches.
inside = np.stack([running_attention(*window, block=16) for window in zip(*cut, strict=True)])
by_hand = from_windows(inside, 12, 12, 4)

windows = Windows(side=4, grid=(12, 12))
same(by_hand, windows.attend(library, *heads)[0, :, 0])
same(by_hand, library(*heads, windows.mask(144))[0, :, 0])  # The same, by hiding all other pairs.

allowed = np.array(windows.mask(144)[0, 0])
here = 5 * 12 + 6
_, (left, right) = plt.subplots(1, 2, figsize=(7, 3.4), layout="constrained")
left.imshow(allowed[here].reshape(12, 12), cmap="Blues", vmax=1.6)
left.plot(6, 5, "kx")
left.set(title="What one patch sees", xlabel="column", ylabel="row")
right.imshow(allowed, cmap="Blues", vmax=1.6)
right.set(title=f"The {allowed.mean():.0%} of pairs that are left", xlabel="key", ylabel="query")
plt.show()

# %% [markdown]
# With windows of a fixed size, the work grows only as fast as the image. But this is another model:
# no news crosses a window's border. `model.window` therefore leaves every third block global. Swin
# instead shifts the windows of every other block, as [this example](../../examples/swin.py) does.
#
# [Our measurement](../results/speed.md#the-cost-of-attention) has the time, the memory and the accuracy of
# each form.
#
# ![Time, memory and accuracy against the number of tokens](../figures/attention_cost.png)
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Two machines each hold half of the keys. For every query, each gives its `largest` score, its
# `total` and its `output`, as `running_attention` has them before the division. Join the two into the
# attention over all the keys.


# %%
def joined(first, second):
    raise NotImplementedError


@checks(joined)
def _(answer):
    def half(keys):
        scores = query @ key[keys].T / 16**0.5
        exps = np.exp(scores - (largest := scores.max(axis=1, keepdims=True)))
        return largest, exps.sum(axis=1, keepdims=True), exps @ value[keys]

    same(answer(half(slice(72)), half(slice(72, None))), library(*heads)[0, :, 0])


# %% [markdown]
# **2.** A model has 12 blocks, of which 4 are global, and the others have windows of `side` patches on a
# side. What fraction of full attention's pairs does it compare, with so many `tokens`? Where does that
# fraction go as the image grows?


# %%
def fraction_of_pairs(tokens: int, side: int) -> float:
    raise NotImplementedError


@checks(fraction_of_pairs)
def _(answer):
    same(answer(144, 4), (4 + 8 * allowed.mean()) / 12)
    same(answer(10**8, 16), 1 / 3)
