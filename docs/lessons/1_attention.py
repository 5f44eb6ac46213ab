# %% [markdown]
# # 1. Attention
#
# **How can one part of an image find out about another?** A patch of brown could be a horse or a
# fence, and only the other patches can tell.
#
# A **Transformer** holds its input as a list of vectors, called **tokens**. Their length is the
# model's **width**. In lesson 3 each will stand for a patch of an image. **Attention** lets each
# token fetch information from the others, and choose by content which ones to fetch from.
#
# ![Queries meet keys to give weights, which average the values](diagrams/attention.svg)
#
# Three learned matrices give each token three roles. Its **query** is what it looks for, its
# **key** is what it can be found by, and its **value** is what it hands over when found. With the
# tokens as the rows of $X$, and $d$ the length of a query or a key:
#
# $$Q = XW_Q, \quad K = XW_K, \quad V = XW_V$$
#
# $$\mathrm{Attention} = \mathrm{softmax}\left(\frac{QK^\top}{\sqrt{d}}\right) V$$
#
# ([Vaswani et al. 2017](https://arxiv.org/abs/1706.03762), *Attention Is All You Need*, section
# 3.2.1.) We take three tokens of width 4 through that line, with numbers that can be checked on
# paper. Here $d$ is 3.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pieces
from course import checks, draw_table, same

from vit_jax.models import Attention

X = np.float32([[1, 0, 1, 0], [0, 2, 0, 2], [1, 1, 1, 1]])
WQ = np.float32([[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]])
WK = np.float32([[0, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]])
WV = np.float32([[0, 2, 0], [0, 3, 0], [1, 0, 3], [1, 1, 0]])
Q = X @ WQ
K = X @ WK
V = X @ WV

_, panels = plt.subplots(1, 3, figsize=(8, 2.8), layout="constrained")
for axes, title, table in zip(panels, ("queries Q", "keys K", "values V"), (Q, K, V), strict=True):
    draw_table(axes, table, title, rows="token")
plt.show()

# %% [markdown]
# ## Self-attention: scores, weights, and the weighted mean
#
# Entry $(i, j)$ of $QK^\top$ is the dot product of query $i$ and key $j$: their **score**. We
# divide by $\sqrt{3}$. Then the softmax of [lesson 0](0_from_numpy.md) turns each row into positive
# **weights** that sum to 1. (These weights are computed anew for each input, and are not
# parameters. Nor is this key the random key of lesson 0.) Token $i$'s output is the mean of the
# values under those weights.


# %%
def softmax(scores: np.ndarray) -> np.ndarray:
    exps = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exps / exps.sum(axis=-1, keepdims=True)


scores = Q @ K.T
weights = softmax(scores / np.sqrt(3))
Z = weights @ V

_, panels = plt.subplots(1, 4, figsize=(10, 2.9), layout="constrained")
draw_table(panels[0], scores, "scores", "query", "key")
draw_table(panels[1], scores / np.sqrt(3), "divided", "query", "key")
draw_table(panels[2], weights, "weights", "query", "key")
draw_table(panels[3], Z, "output: weights @ V", "token")
plt.show()

# %% [markdown]
# Token 1 puts 91% of its weight on itself, so its output is close to its own value, `[2, 8, 0]`.
# Token 0 cannot choose between tokens 1 and 2, and gets a blend.
#
# The library's layer ends with one more matrix, `out`. With the identity there, it gives our `Z`.
# Its `width` is that of $Q$, $K$ and $V$, which in real models is also the tokens'. It takes the
# tokens twice: those that ask, and those that answer. When they are the same, this is
# **self-attention**. (`train` turns on what is done only in training. Here that is nothing.)

# %%
kernels = {"query": WQ, "key": WK, "value": WV, "out": np.eye(3)}
params = {name: {"kernel": kernel, "bias": np.zeros(3)} for name, kernel in kernels.items()}
x = jnp.asarray(X[None])  # A batch of one.
same(Attention(width=3, num_heads=1).apply({"params": params}, x, x, train=False)[0], Z)

# %% [markdown]
# ## Why divide by $\sqrt{d}$?
#
# A score is a sum of $d$ products, so with random entries its **standard deviation** is
# $\sqrt{d}$. Large scores make the softmax pick one key and ignore the rest. A small change to the
# scores then changes nothing, so there is no gradient to learn from. The division keeps the deviation
# at 1 for every $d$.

# %%
random = np.random.default_rng(0)
sizes = [2, 8, 32, 128, 512]
raw = [random.normal(size=(500, d)) @ random.normal(size=(d, 64)) for d in sizes]
unscaled = [softmax(s).max(axis=1).mean() for s in raw]
scaled = [softmax(s / np.sqrt(d)).max(axis=1).mean() for s, d in zip(raw, sizes, strict=True)]
assert unscaled[-1] > 0.85 and max(scaled) < 0.15

_, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
axes.plot(sizes, unscaled, "o-", label="without the division")
axes.plot(sizes, scaled, "s-", label="with it")
axes.set(xscale="log", xlabel="d", ylabel="largest of 64 weights", ylim=(0, 1))
axes.legend()
plt.show()

# %% [markdown]
# ## Multi-head attention
#
# One softmax gives one weighted mean, so a token that needs two things gets a blur of both.
# **Multi-head attention** (section 3.2.2) cuts the columns, or **channels**, of $Q$, $K$ and $V$
# into slices, the **heads**, and lets each attend by itself. So $d$ is the width over the number of
# heads. The results are laid side by side, and `out` mixes them. More heads need no more
# parameters.
#
# ![The width is cut into heads, which attend apart and are joined again](diagrams/heads.svg)

# %%
layer = Attention(width=8, num_heads=2)
x = jax.random.normal(jax.random.key(0), (1, 5, 8))  # [batch, tokens, width]
variables = layer.init(jax.random.key(1), x, x, train=False)
p = variables["params"]  # The biases start at zero, so we leave them out.

slices = [np.hsplit(x[0] @ p[name]["kernel"], 2) for name in ("query", "key", "value")]
heads = [softmax(q @ k.T / np.sqrt(4)) @ v for q, k, v in zip(*slices, strict=True)]
same(layer.apply(variables, x, x, train=False)[0], np.hstack(heads) @ p["out"]["kernel"])

# %% [markdown]
# That is the heart of `MultiHeadAttention`, in [`attention.py`](../../vit_jax/models/attention.py). Its masks
# are for the decoder, in [lesson 6](6_decoder.md). The `Attention` that we used is a subclass with later
# papers' options, which are all off by default.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Write `attend` for `[tokens, d]` arrays of any size. There may be more keys than queries.


# %%
def attend(query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
    raise NotImplementedError


@checks(attend)
def _(answer):
    slips = {
        "The scores are not divided by the square root of d.": softmax(scores[:2]) @ V,
        "The scores are divided by d, and not by its root.": softmax(scores[:2] / 3) @ V,
        "The softmax runs over the queries, not the keys.": softmax(scores[:2].T / 3**0.5).T @ V,
        "Those are the weights. They still have to take the mean of the values.": weights[:2],
    }
    same(answer(Q[:2], K, V), Z[:2], slips=slips)
    fixed = {"d is the length of a query, whatever that is.": softmax(2 * scores / 3**0.5) @ V}
    same(answer(np.tile(Q, 4), np.tile(K, 4) / 2, V), Z, slips=fixed)


# %% [markdown]
# **2.** Attention can be a look-up table. Give a query `[3]` that puts at least 99% of its weight
# on key number `wanted`. The keys are the rows of a 3x3 matrix that can be inverted.


# %%
def query_for(keys: np.ndarray, wanted: int) -> np.ndarray:
    raise NotImplementedError


@checks(query_for)
def _(answer):
    keys = np.float32([[1, 0, 0], [3, 1, 0], [0, 1, 1]])
    for wanted in range(3):
        weight = softmax(answer(keys, wanted) @ keys.T / np.sqrt(3))[wanted]
        assert weight >= 0.99, (
            f"Key {wanted} gets {weight:.1%}. Solve for the scores that you want."
        )


# %% [markdown]
# **3. The first piece of your own ViT.** Write multi-head self-attention for one image's tokens `x`,
# `[tokens, width]`. `p` holds four `[width, width]` matrices: `p["query"]`, `p["key"]`, `p["value"]`
# and `p["out"]`. Here each is the matrix itself, with no `["kernel"]` and no bias. The check tries
# several widths and numbers of heads, so compute $d$ from them. Use `jnp` and `jax.nn.softmax` in place of `np` and our `softmax`, so that JAX can
# take its gradient. A loop over the heads will do. Keep your answer: lesson 4 trains it.


# %%
def multi_head_attention(p: dict, x: jax.Array, heads: int) -> jax.Array:
    raise NotImplementedError


checks(multi_head_attention)(pieces.check_attention)

# %% [markdown]
# Next: [2. The encoder block](2_encoder.md).
