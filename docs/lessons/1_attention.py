# %% [markdown]
# # 1. Attention by hand
#
# A Transformer holds its input as a list of vectors, called tokens. Attention lets each token
# fetch information from the others, and choose by content which ones to fetch from:
#
# $$\mathrm{Attention}(Q, K, V) = \mathrm{softmax}\left(\frac{QK^\top}{\sqrt{d}}\right) V$$
#
# We take three tokens of width 4 through that line, with numbers small enough to check on paper.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from vit_jax.models import Attention

np.set_printoptions(precision=4, suppress=True)
X = np.float32([[1, 0, 1, 0], [0, 2, 0, 2], [1, 1, 1, 1]])

# %% [markdown]
# ## Queries, keys and values
#
# Three learned matrices give each token three roles. Its **query** is what it looks for, its
# **key** is what it can be found by, and its **value** is what it hands over when found.

# %%
WQ = np.float32([[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]])
WK = np.float32([[0, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]])
WV = np.float32([[0, 2, 0], [0, 3, 0], [1, 0, 3], [1, 1, 0]])
Q, K, V = X @ WQ, X @ WK, X @ WV
print(f"Q\n{Q}\nK\n{K}\nV\n{V}")

# %% [markdown]
# ## Scores, weights, and the weighted mean
#
# Entry $(i, j)$ of $QK^\top$ says how well key $j$ answers query $i$. The softmax turns each row
# into positive weights that sum to 1, and token $i$'s output is the mean of the values under them.


# %%
def softmax(scores: np.ndarray) -> np.ndarray:
    exps = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exps / exps.sum(axis=-1, keepdims=True)


scores = Q @ K.T
weights = softmax(scores / np.sqrt(3))
Z = weights @ V

_, panels = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
steps = {"scores: $QK^T$": scores, "weights": weights, "output: weights @ V": Z}
for axes, (title, table) in zip(panels, steps.items(), strict=True):
    axes.imshow(table, cmap="Blues", vmin=0, vmax=1.6 * table.max())
    axes.set(title=title, xticks=range(3), yticks=range(3), ylabel="query")
    for (row, column), value in np.ndenumerate(table):
        axes.text(column, row, f"{round(float(value), 4):g}", ha="center", va="center")
plt.show()

# %% [markdown]
# Token 1 puts 91% of its weight on itself, so its output is close to its own value, `[2, 8, 0]`.
# Token 0 cannot choose between tokens 1 and 2, and gets a blend.
#
# The library's layer ends with one more matrix, `out`. With the identity there, it gives our `Z`.

# %%
kernels = {"query": WQ, "key": WK, "value": WV, "out": np.eye(3)}
params = {name: {"kernel": kernel, "bias": np.zeros(3)} for name, kernel in kernels.items()}
x = jnp.asarray(X[None])  # A batch of one.
np.testing.assert_allclose(Attention(3, 1).apply({"params": params}, x, x, train=False)[0], Z, 1e-5)

# %% [markdown]
# ## Why divide by $\sqrt{d}$?
#
# A score is a sum of $d$ products, so with random entries its spread is $\sqrt{d}$. Large scores
# make the softmax pick one key and ignore the rest. A small change to the scores then changes
# nothing, so there is no gradient to learn from. The scale keeps the spread at 1 for every $d$.

# %%
random, widths = np.random.default_rng(0), [2, 8, 32, 128, 512]
raw = [random.normal(size=(500, d)) @ random.normal(size=(d, 64)) for d in widths]
unscaled = [softmax(s).max(axis=1).mean() for s in raw]
scaled = [softmax(s / np.sqrt(d)).max(axis=1).mean() for s, d in zip(raw, widths, strict=True)]
assert unscaled[-1] > 0.85 and max(scaled) < 0.15

_, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
axes.plot(widths, unscaled, "o-", label="without the scale")
axes.plot(widths, scaled, "o-", label="with it")
axes.set(xscale="log", xlabel="d", ylabel="largest of 64 weights", ylim=(0, 1))
axes.legend()
plt.show()

# %% [markdown]
# ## Many heads
#
# One softmax gives one weighted mean, so a token that needs two things gets a blur of both.
# Multi-head attention cuts $Q$, $K$ and $V$ into slices, and lets each slice attend by itself.
# The results are laid side by side, and `out` mixes them. It needs no more parameters.

# %%
layer = Attention(width=8, num_heads=2)
x = jax.random.normal(jax.random.key(0), (1, 5, 8))
variables = layer.init(jax.random.key(1), x, x, train=False)
p = variables["params"]

slices = [np.hsplit(x[0] @ p[name]["kernel"], 2) for name in ("query", "key", "value")]
heads = [softmax(q @ k.T / np.sqrt(4)) @ v for q, k, v in zip(*slices, strict=True)]
by_hand = np.hstack(heads) @ p["out"]["kernel"]  # The biases start at zero.
np.testing.assert_allclose(layer.apply(variables, x, x, train=False)[0], by_hand, atol=1e-5)

# %% [markdown]
# That is all of [`attention.py`](../../vit_jax/models/attention.py).
