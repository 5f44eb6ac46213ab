# %% [markdown]
# # 2. The encoder block
#
# Attention moves information between tokens, but only takes means of it. A feed-forward network
# (MLP) then works on each token alone. A block is one of each:
#
# $$x \leftarrow x + \mathrm{Attention}(\mathrm{LN}(x)), \qquad
#   x \leftarrow x + W_2\,\mathrm{GELU}(W_1\,\mathrm{LN}(x))$$
#
# LayerNorm (LN) gives each token a mean of 0 and a spread of 1. The "$x +$" is the residual
# connection: a layer adds a correction, and what it has no use for passes by unharmed.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from vit_jax.models import Attention, EncoderBlock
from vit_jax.models.positions import sinusoids

x = jax.random.normal(jax.random.key(0), (1, 6, 32))  # [batch, tokens, width]
block = EncoderBlock(num_heads=4)
variables = block.init(jax.random.key(1), x, train=False)
p = variables["params"]  # Biases start at 0 and the norms' gains at 1, so we leave them out.


def norm(x: jax.Array) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6)


def attend(x: jax.Array) -> jax.Array:
    return Attention(32, 4).apply({"params": p["attn"]}, x, x, train=False)


def mlp(x: jax.Array) -> jax.Array:
    wide = jax.nn.gelu(x @ p["mlp"]["expand"]["kernel"], approximate=False)  # 32 -> 128
    return wide @ p["mlp"]["project"]["kernel"]  # 128 -> 32


y = x + attend(norm(x))
y = y + mlp(norm(y))
np.testing.assert_allclose(block.apply(variables, x, train=False), y, atol=1e-5)

# %% [markdown]
# ## Pre-norm and post-norm
#
# That was pre-norm, as in the ViT. The original Transformer normalises after the sum ("Add &
# Norm"), with the same parameters.

# %%
y = norm(x + attend(x))
y = norm(y + mlp(y))
np.testing.assert_allclose(
    block.clone(pre_norm=False).apply(variables, x, train=False), y, atol=1e-5
)

# %% [markdown]
# A block's output has its input's shape, so blocks stack. In a post-norm stack every norm shrinks
# what came before it, and the input fades at a steady rate. A pre-norm stack only adds, so a direct
# path stays open from the loss to the first layer. That is why it is easier to train when deep.

# %%
stack = [block.init(key, x, train=False) for key in jax.random.split(jax.random.key(2), 16)]
_, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
likeness = {}
for name in ("pre-norm", "post-norm"):
    y, likeness[name] = x, [1.0]
    for weights in stack:
        y = block.clone(pre_norm=name == "pre-norm").apply(weights, y, train=False)
        likeness[name].append(float((norm(y) * norm(x)).mean()))
    axes.plot(likeness[name], "o-", label=name)
assert np.mean(likeness["pre-norm"][6:]) > np.mean(likeness["post-norm"][6:]) + 0.1
axes.set(xlabel="blocks (untrained)", ylabel="correlation with the input")
axes.legend()
plt.show()

# %% [markdown]
# ## Order is lost
#
# Nothing in a block knows where a token stands. Shuffle the input, and out come the same vectors,
# shuffled the same way: "dog bites man" and "man bites dog" look alike.

# %%
order = np.array([3, 0, 5, 1, 4, 2])


def shuffling_changes(positions: np.ndarray) -> float:
    shuffled_first = block.apply(variables, x[:, order] + positions, train=False)
    shuffled_after = block.apply(variables, x + positions, train=False)[:, order]
    return float(jnp.abs(shuffled_first - shuffled_after).max())


assert shuffling_changes(np.zeros((1, 6, 32))) < 1e-5

# %% [markdown]
# ## Positions restore it
#
# So we add a different vector to the token in each place. The original Transformer uses waves,
#
# $$P_{p,2i} = \sin(p / 10000^{2i/d}), \qquad P_{p,2i+1} = \cos(p / 10000^{2i/d}),$$
#
# like the hands of a clock: fast ones tell neighbours apart, and slow ones distant places. The dot
# product of two such vectors depends only on their distance, which is what attention computes.

# %%
angles = np.arange(50)[:, None] / 10_000 ** (np.arange(0, 32, 2) / 32)
table = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(50, 32)
np.testing.assert_allclose(sinusoids(50, 32), table, atol=1e-6)
np.testing.assert_allclose(table[3] @ table[7], table[40] @ table[44])
assert shuffling_changes(table[None, :6]) > 0.5

_, (left, right) = plt.subplots(1, 2, figsize=(8, 3.3), layout="constrained")
left.imshow(table, cmap="RdBu", aspect="auto")
left.set(title="The table", xlabel="channel", ylabel="position")
right.imshow(table @ table.T)
right.set(title="Dot products", xlabel="position", ylabel="position")
plt.show()

# %% [markdown]
# The ViT makes the table a parameter and learns it. Any table of distinct rows breaks the symmetry,
# even a random one. Training then makes the rows of neighbouring patches alike, which `report`
# draws for any run.

# %%
assert shuffling_changes(np.random.default_rng(0).normal(size=(1, 6, 32))) > 0.5

# %% [markdown]
# The block is in [`blocks.py`](../../vit_jax/models/blocks.py).
