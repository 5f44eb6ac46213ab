# %% [markdown]
# # 2. The encoder block
#
# **Attention only takes means of what the tokens hold. Where does anything new get computed?** In
# a second step, which works on each token alone. A **block** is one step of each kind, and the
# **encoder** is a stack of blocks. Their number is the model's **depth**.
#
# ![A block: norm, attention and a sum, then norm, MLP and a sum](diagrams/block.svg)
#
# $$x \leftarrow x + \mathrm{Attention}(\mathrm{LN}(x)), \qquad
#   x \leftarrow x + \mathrm{MLP}(\mathrm{LN}(x))$$
#
# ([Dosovitskiy et al. 2021](https://arxiv.org/abs/2010.11929), *An Image is Worth 16x16 Words*,
# section 3.1, equations 2 and 3.) Three things here are new.
#
# - The **MLP**, or multi-layer perceptron, is two dense layers: one makes a token four times as
#   wide, and the other narrows it again. Two matrices in a row are only one matrix, so a bend comes
#   between them. That bend is **GELU** ([Hendrycks and Gimpel
#   2016](https://arxiv.org/abs/1606.08415)), which lets positive numbers through and fades negative
#   ones to 0.
# - **LayerNorm**, or LN ([Ba et al. 2016](https://arxiv.org/abs/1607.06450)), shifts and scales
#   each token to a mean of 0 and a standard deviation of 1, so that every layer gets numbers of a familiar
#   size. It ends with a learned gain and bias.
# - The "$x +$" is the **residual connection**. A step adds a correction, and whatever it has no use
#   for passes by unharmed.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pieces
from course import checks, same
from jax.scipy.stats import norm as normal

from vit_jax.models import Attention, EncoderBlock


def gelu(x: jax.Array) -> jax.Array:
    return x * normal.cdf(x)  # x times P(a standard normal number < x).


def norm(x: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6)


token = 6 + 3 * jax.random.normal(jax.random.key(3), (32,))
line = jnp.linspace(-4, 3)
_, (left, right) = plt.subplots(1, 2, figsize=(8, 2.7), layout="constrained")
left.plot(line, gelu(line))
left.set(title="GELU", xlabel="in", ylabel="out")
left.grid()
right.plot(token, "o-", label="before")
right.plot(norm(token), "s-", label="after")
right.set(title="LayerNorm of one token", xlabel="channel")
right.legend()
plt.show()

# %% [markdown]
# ## The block by hand: LayerNorm, the MLP and residual connections

# %%
x = jax.random.normal(jax.random.key(0), (1, 6, 32))  # [batch, tokens, width]
block = EncoderBlock(num_heads=4)
variables = block.init(jax.random.key(1), x, train=False)
p = variables["params"]  # Biases start at 0 and the norms' gains at 1, so we leave them out.


def attend(x: jax.Array) -> jax.Array:
    return Attention(32, 4).apply({"params": p["attn"]}, x, x, train=False)  # Lesson 1.


def mlp(x: jax.Array) -> jax.Array:
    wide = gelu(x @ p["mlp"]["expand"]["kernel"])  # 32 -> 128
    return wide @ p["mlp"]["project"]["kernel"]  # 128 -> 32


y = x + attend(norm(x))
y = y + mlp(norm(y))
same(block.apply(variables, x, train=False), y)

# %% [markdown]
# ## Why the layer norm comes first
#
# That order is called **pre-norm**. The original Transformer is **post-norm**: it normalises after
# each sum. We stack 16 untrained blocks of each kind, and measure how much of the input is left:
# their **correlation** is 1 if they are the same, and 0 if they are unrelated. (`split` makes many
# random keys of one, and `clone` copies a module with other settings.)

# %%
stack = [block.init(key, x, train=False) for key in jax.random.split(jax.random.key(2), 16)]
_, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
likeness = {}
for name, mark in (("pre-norm", "o-"), ("post-norm", "s-")):
    y = x
    likeness[name] = [1.0]
    for weights in stack:
        y = block.clone(pre_norm=name == "pre-norm").apply(weights, y, train=False)
        likeness[name].append(float((norm(y) * norm(x)).mean()))
    axes.plot(likeness[name], mark, label=name)
assert np.mean(likeness["pre-norm"][6:]) > np.mean(likeness["post-norm"][6:]) + 0.1
axes.set(xlabel="blocks (untrained)", ylabel="correlation with the input")
axes.legend()
plt.show()

# %% [markdown]
# Both fade. But each norm of a post-norm stack shrinks all that came before it, and soon nothing is
# left. A pre-norm stack only adds, so some of the input always remains, and a direct path stays open
# from the loss to the first layer. That makes it easier to train when deep ([Xiong et al.
# 2020](https://arxiv.org/abs/2002.04745)).
#
# ## Order is lost
#
# Nothing in a block knows where a token stands. Shuffle the input, and out come the same vectors,
# shuffled the same way. A face and a jigsaw of it would look alike.
#
# The cure is to add a different vector, a **positional encoding**, to each token. Any distinct
# vectors will do, even random ones. [Lesson 8](8_positions.md) has better ones.

# %%
order = np.array([3, 0, 5, 1, 4, 2])


def shuffling_changes(positions: np.ndarray) -> float:
    shuffled_first = block.apply(variables, x[:, order] + positions, train=False)
    shuffled_after = block.apply(variables, x + positions, train=False)[:, order]
    return float(jnp.abs(shuffled_first - shuffled_after).max())


assert shuffling_changes(np.zeros((1, 6, 32))) < 1e-5
assert shuffling_changes(np.random.default_rng(0).normal(size=(1, 6, 32))) > 0.5

# %% [markdown]
# The pre-norm block is `Block`, in [`blocks.py`](../../vit_jax/models/blocks.py). The `EncoderBlock` that we
# used is its subclass in [`options.py`](../../vit_jax/models/options.py), which adds post-norm and other options.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Write the post-norm block from the same three functions.


# %%
def post_norm_block(x, attend, mlp, norm):
    raise NotImplementedError


@checks(post_norm_block)
def _(answer):
    right = block.clone(pre_norm=False).apply(variables, x, train=False)
    slips = {"That is the pre-norm block.": block.apply(variables, x, train=False)}
    slips["Each norm must take the sum, with its x +."] = norm(mlp(norm(attend(x))))
    same(answer(x, attend, mlp, norm), right, slips=slips)


# %% [markdown]
# **2.** How many parameters has a block of a given width? Count its six dense layers, each with a
# kernel and a bias, and its two norms.


# %%
def parameters_in_a_block(width: int) -> int:
    raise NotImplementedError


@checks(parameters_in_a_block)
def _(answer):
    for width in (8, 32):
        drawn = block.init(jax.random.key(0), x[..., :width], train=False)
        right = sum(array.size for array in jax.tree.leaves(drawn))
        slips = {"Each norm has a gain and a bias for each channel.": right - 4 * width}
        slips["Each dense layer has a bias for each output."] = right - 9 * width
        slips["Those are only the kernels. Add the biases and the norms."] = 12 * width**2
        same(answer(width), right, 0, slips)


# %% [markdown]
# **3. The second piece of your own ViT.** Write the pre-norm block for one image's tokens `x`,
# `[tokens, width]`, with its norm and its MLP inside it. `p["expand"]` and `p["project"]` are the MLP's
# matrices, `jax.nn.gelu` is its bend, and `attend(x)` is given. Leave out the norm's gain and bias. Call nothing
# from the cells above, and keep your answer: lesson 4 trains it.


# %%
def encoder_block(p: dict, x: jax.Array, attend) -> jax.Array:
    raise NotImplementedError


checks(encoder_block)(pieces.check_block)

# %% [markdown]
# Next: [3. From pixels to tokens](3_pixels_to_tokens.md).
