# %% [markdown]
# # 8. Positional encoding, and the parts of today's ViTs
#
# Attention ignores the order of its tokens, as lesson 2 showed. Without position embeddings, a ViT
# could not tell an image from the same patches shuffled.
#
# **A learned table tells each token where it is. Why should the model have to learn from data that
# position 9 lies below position 1?** It need not. That table is the paper's **positional encoding**,
# also called its position embedding. Three other positional encodings give the model that knowledge.
#
# ![Positions are added to tokens, rotate queries and keys, or bias the scores](diagrams/positions.svg)
#
# ## Sinusoidal positional encoding: waves, added to the tokens
#
# The original Transformer fixes the table. For position $p$, channels $2i$ and $2i + 1$, and width $w$
# ([Vaswani et al. 2017](https://arxiv.org/abs/1706.03762), section 3.5):
#
# $$P_{p,2i} = \sin(p / 10000^{2i/w}), \qquad P_{p,2i+1} = \cos(p / 10000^{2i/w})$$
#
# These are like the hands of a clock: fast ones tell neighbours apart, and slow ones distant
# positions. The dot product of two rows depends only on their distance. For an image, half of the
# channels follow the row and half the column. On the right below, that makes a patch most like its
# neighbours.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from course import checks, same

from vit_jax.models import ViT
from vit_jax.models.places import grid_places
from vit_jax.models.positions import grid_sinusoids, sinusoids
from vit_jax.models.qk_norm import QKNorm
from vit_jax.models.relative import RelativeBias
from vit_jax.models.rope import rotated
from vit_jax.models.swiglu import SwiGlu

angles = np.arange(50)[:, None] / 10_000 ** (np.arange(0, 32, 2) / 32)
table = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(50, 32)
same(sinusoids(50, 32), table)
same(table[3] @ table[7], table[40] @ table[44])

grid = grid_sinusoids(8, 8, 32)
here = 3 * 8 + 2  # The patch at row 3, column 2.
_, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
left.imshow(table, cmap="PuOr_r", aspect="auto")
left.set(title="The table", xlabel="channel", ylabel="position")
plt.colorbar(right.imshow((grid @ grid[here]).reshape(8, 8)))
right.set(title="On a grid: dot products with one patch")
plt.show()

# %% [markdown]
# ## Rotary position embedding (RoPE): rotations of queries and keys
#
# **Rotary positions**, or RoPE ([Su et al. 2021](https://arxiv.org/abs/2104.09864), section 3.2),
# add nothing. They take a query's channels in pairs, as points in a plane, and rotate each pair by an
# angle in proportion to the token's position. The keys are rotated likewise. A dot product sees only
# the angle between two points. So with $R_p$ the rotation for position $p$:
#
# $$(R_p\,q) \cdot (R_r\,k) = q \cdot (R_{r-p}\,k)$$
#
# The code takes four steps, for a vector of 8 channels at each of 64 patches.
#
# 1. `coords` has each patch's row and column.
# 2. The 8 channels make 4 pairs: channel $c$ goes with channel $c + 4$. Two pairs follow the row, and
#    two the column. Of each two, one turns fast and one slowly, like the waves above. So `angles` has
#    4 angles for each patch.
# 3. A pair $(a, b)$ is written as the complex number $a + ib$, in Python `a + 1j * b`. Multiplying
#    that by $e^{i\,\text{angle}}$ rotates it, to $(a \cos - b \sin,\; a \sin + b \cos)$.
# 4. The real and the imaginary parts are the 8 channels again.

# %%
coords = grid_places(8, 8, before=0, after=0)  # [1, 64, 2]: each patch's row and column.
vector = np.float32([1, 1, 1, 1, 0, 0, 0, 0])
speeds = 100.0 ** -np.array([0, 0.5])  # Radians for each patch: a fast hand, and a slow one.
angles = np.hstack([coords[0, :, :1] * speeds, coords[0, :, 1:] * speeds])  # [64, 4]
pairs = (vector[:4] + 1j * vector[4:]) * np.exp(1j * angles)
by_hand = np.hstack([pairs.real, pairs.imag])

same(rotated(jnp.tile(vector, (1, 64, 1, 1)), coords)[0, :, 0], by_hand)
same(by_hand[0] @ by_hand[10], by_hand[45] @ by_hand[55])  # Both are 1 down and 2 across.

_, (left, right) = plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")
for column, point in enumerate(pairs[:6, 2]):
    left.plot([0, point.real], [0, point.imag], "C0o-", markevery=[1])
    left.annotate(column, (point.real, point.imag), (5, 5), textcoords="offset points")
left.set(title="One pair, in columns 0 to 5", aspect="equal")
left.margins(0.15)
plt.colorbar(right.imshow((by_hand @ by_hand[here]).reshape(8, 8)))
right.set(title="Scores, if all tokens are alike")
plt.show()

# %% [markdown]
# ## Relative position bias: a bias on the scores
#
# **Relative positions** ([Liu et al. 2021](https://arxiv.org/abs/2103.14030), section 3.2) say it
# outright. Each head learns a number for each offset between two patches, and adds it to the score:
#
# $$\mathrm{softmax}\left(\frac{QK^\top}{\sqrt{d}} + B\right) V$$
#
# Ours start out favouring near patches, each head to another side. These are the weights of the
# query at the white cross, in two untrained models. Under each is how much of the weight lies in the
# 3x3 patches around it.

# %%
bias, _ = RelativeBias(num_heads=4).init_with_output(jax.random.key(0), coords)
same(bias[0, :, 0, 10], bias[0, :, 45, 55])

images = jax.random.normal(jax.random.key(0), (1, 32, 32, 3))
reach = {}
distances = np.linalg.norm(coords[0] - coords[0, here], axis=-1)
_, panels = plt.subplots(2, 4, figsize=(7.5, 4.5), layout="constrained")
for row, kind in zip(panels, ("learned", "relative"), strict=True):
    vit = ViT(10, patch_size=4, width=32, depth=1, num_heads=4, pool="mean", positions=kind)
    variables = vit.init(jax.random.key(1), images, train=False)
    _, kept = vit.apply(variables, images, train=False, mutable="intermediates")
    weights = kept["intermediates"]["block_0"]["attn"]["attention"][0][0, :, here]
    reach[kind] = (weights @ distances).mean()
    for head, axes in enumerate(row):
        axes.imshow(weights[head].reshape(8, 8), vmin=0)
        axes.plot(2, 3, "wx")
        axes.set(title=f"{kind}, head {head}", xticks=[], yticks=[])
        axes.set_xlabel(f"{weights[head, distances < 1.5].sum():.0%} near")
plt.show()
assert reach["relative"] < 0.6 * reach["learned"]

# %% [markdown]
# A 3x3 convolution, as in [lesson 7](7_why_cnns_win.md), would have 100% there, and attention that is
# spread evenly 14%. The learned table is near the second. The bias lies between them, and its first
# heads are the most local. It is only a start, which the model is free to unlearn.
#
# None of the three is tied to one grid, so a model can train on small images first.
#
# ## The other parts of today's ViTs
#
# | part | the trouble | the cure |
# |---|---|---|
# | [QK-norm](../../vit_jax/models/qk_norm.py) | scores grow until no gradient passes | a LayerNorm on queries and keys |
# | [SwiGLU](../../vit_jax/models/swiglu.py) | a sum and a bend are slow to say "both" | one layer multiplies another |
# | [registers](../../vit_jax/models/registers.py) | large ViTs use patches as scratch space | spare tokens that nothing reads |
# | [attention pooling](../../vit_jax/models/attention_pool.py) | a mean counts all patches alike | a learned query weighs them |
# | [overlap](../../vit_jax/models/overlap.py) | an edge between patches is in neither | each patch has a margin |
#
# Each file names its paper. QK-norm, for one, makes the scores blind to the size of their inputs:

# %%
query, key = jax.random.normal(jax.random.key(2), (2, 1, 5, 4, 8))
usual, _ = QKNorm().init_with_output(jax.random.key(0), query, key)
huge, _ = QKNorm().init_with_output(jax.random.key(0), 1000 * query, 1000 * key)
same(np.array(huge), np.array(usual), tolerance=1e-3)

# %% [markdown]
# Does any of this help? We [added `modern_vit`'s changes one by
# one](../results/studies.md#the-parts-of-todays-vits), at equal compute and with one seed. Relative positions
# gave 2.0 points, attention pooling 2.6, and the overlap next to nothing. The most, 3.7 points, came from
# no new part: a narrower and deeper model, which gets more epochs from the same compute.
# [Lesson 11](11_experiments.md) shows how to find out for the other parts.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Write a bias `[tokens, tokens]` that limits attention to a 3x3 window: 0 for a patch itself
# and its eight neighbours, and $-\infty$ for the others. `coords` is `[tokens, 2]`.


# %%
def window_bias(coords: np.ndarray) -> np.ndarray:
    raise NotImplementedError


@checks(window_bias)
def _(answer):
    expected = np.zeros((2, 8, 8))
    expected[0, :2, :2] = 1 / 4
    expected[1, 2:5, 1:4] = 1 / 9
    same(jax.nn.softmax(answer(np.array(coords[0]))[[0, here]]).reshape(2, 8, 8), expected)


# %% [markdown]
# **2.** SwiGLU is $(\mathrm{silu}(xW_\text{gate}) \odot xW_\text{expand})\,W_\text{project}$, where
# $\odot$ multiplies entry by entry and $\mathrm{silu}(x) = x / (1 + e^{-x})$. Write it.


# %%
def swiglu(x, gate, expand, project):
    raise NotImplementedError


@checks(swiglu)
def _(answer):
    expected, drawn = SwiGlu(12).init_with_output(jax.random.key(0), query[0], train=False)
    same(answer(query[0], **{name: p["kernel"] for name, p in drawn["params"].items()}), expected)
