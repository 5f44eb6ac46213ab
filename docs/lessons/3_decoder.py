# %% [markdown]
# # 3. The decoder
#
# The ViT does not need this lesson. It is about the Transformer that the ViT was cut from.
#
# **How can a model write a sentence, when it has one answer for each token?** It writes one token
# at a time, and reads what it has written. Here a token stands for a word or a piece of one. The
# encoder reads the **source** sentence, and a second stack, the **decoder**, writes the **target**.
#
# ![The encoder's tokens feed the decoder's cross-attention](diagrams/decoder.svg)
#
# The decoder is trained on all positions at once, with the true sentence as its input. So each position
# must be kept from seeing the token that it should predict. A **causal mask** $M$ sets the scores
# of later keys to $-\infty$, and so their weights to 0:
#
# $$\mathrm{softmax}\left(\frac{QK^\top}{\sqrt{d}} + M\right) V, \qquad
#   M_{ij} = \begin{cases} 0 & j \le i \\ -\infty & j > i \end{cases}$$
#
# ([Vaswani et al. 2017](https://arxiv.org/abs/1706.03762), section 3.2.3.)

# %%
import tempfile

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from course import checks, draw_table, same

import vit_jax
from vit_jax.data.special_tokens import EOS, PAD, SOS
from vit_jax.models.attention import attention_weights

Q = jnp.float32([[1, 0, 2], [2, 2, 2], [2, 1, 3]])  # From lesson 1.
K = jnp.float32([[0, 1, 1], [4, 4, 0], [2, 3, 1]])
V = jnp.float32([[1, 2, 3], [2, 8, 0], [2, 6, 3]])

causal = jnp.tri(3, dtype=bool)
weights = jax.nn.softmax(jnp.where(causal, Q @ K.T / jnp.sqrt(3), -jnp.inf))
_, (left, right) = plt.subplots(1, 2, figsize=(5.6, 2.9), layout="constrained")
draw_table(left, weights, "weights", "query", "key")
draw_table(right, weights @ V, "output", "token")
plt.show()

theirs = attention_weights(Q[None, :, None], K[None, :, None], causal[None, None])
same(theirs[0, 0], weights)

# %% [markdown]
# The first token sees only itself, so its output is its own value. The last row is as in lesson 1.
#
# ## Cross-attention
#
# After looking back at its own tokens, a decoder block looks across at the source sentence. That
# **cross-attention** has queries from the decoder, and keys and values from the encoder.
#
# We train a small one on a made-up language, in which adjectives and articles follow their noun,
# and the verb comes last. Its **tokenizer** turns text into the numbers of its pieces, and back.

# %%
config = vit_jax.load_config(
    "translate_toy", {"train.eval_every_epochs": 0, "runtime.tensorboard": False}
)
with tempfile.TemporaryDirectory() as workdir:
    vit_jax.train(config, workdir)
    model = vit_jax.load(workdir)

# %% [markdown]
# ## One token at a time
#
# Start from `<sos>`, the token for the start of a sentence. Take the most probable next token,
# append it, and repeat until `<eos>`, the token for its end. With `mutable="intermediates"`,
# `apply` also returns the attention weights.


# %%
@jax.jit
def forward(source: jax.Array, target: jax.Array) -> tuple[jax.Array, dict]:
    return model.module.apply(model.variables, source, target, train=False, mutable="intermediates")


sentence = "the small red cat follows a happy dog"
source, written = model.tokenizer.encode(sentence), [SOS]
while written[-1] != EOS:
    target = written + [PAD] * (16 - len(written))  # One shape, so that it compiles once.
    logits, seen = forward(np.array([source]), np.array([target]))
    probs = jax.nn.softmax(logits[0, len(written) - 1])
    written.append(int(probs.argmax()))
    *so_far, newest = model.tokenizer.pieces(written)
    print(f"{''.join(so_far).replace('▁', ' '):45} -> {newest.strip('▁'):6} {probs.max():.0%}")

assert model.tokenizer.decode(written) == "miso ruba pika li wafo joya un sekas"
assert model.tokenizer.decode(written) == model.translate(sentence, beam=1)

# %% [markdown]
# Word for word, that is "cat red small the dog happy a follows". The cross-attention shows which
# source words it read for each word that it wrote: in layer 1 the bright cells jump about in just
# that order.

# %%
_, panels = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
for layer, axes in enumerate(panels):
    (across,) = seen["intermediates"][f"decoder_{layer}"]["cross"]["attention"]
    axes.imshow(across[0].mean(axis=0)[: len(written) - 1], cmap="magma", vmin=0)
    for axis, tokens in ((axes.xaxis, source), (axes.yaxis, written[1:])):
        axis.set_ticks(range(len(tokens)), [p.strip("▁") for p in model.tokenizer.pieces(tokens)])
    axes.tick_params(axis="x", rotation=90)
    axes.set_title(f"Layer {layer}, mean of the heads")
plt.show()

# %% [markdown]
# ## Padding
#
# Sentences in a batch are filled up to one length with a **padding** token. It is masked as a key,
# so no real token reads it. It needs no mask as a query: it computes something, which nothing reads
# and the loss ignores.

# %%
padded, _ = forward(np.array([source + [PAD] * 5]), np.array([target]))
same(padded, logits, tolerance=1e-3)

# %% [markdown]
# Our loop computed every earlier token again at each step. Under a causal mask they cannot change,
# so [`decoding.py`](../../vit_jax/models/decoding.py) keeps their keys and values, and computes
# only the newest. It also follows several candidates at once, which is **beam search**.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Build the decoder's whole mask, `[queries, keys]`, which is true where a query may look:
# never ahead, and never at `padding`.


# %%
def decoder_mask(tokens: np.ndarray, padding: int) -> np.ndarray:
    raise NotImplementedError


@checks(decoder_mask)
def _(answer):
    expected = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 0, 1]]
    same(np.float32(answer(np.array([5, 9, PAD, 7]), PAD)), expected)


# %% [markdown]
# **2.** With the earlier keys and values kept, the newest token needs no mask. Give its output from
# its own query `[d]`, and the keys and values so far, its own included.


# %%
def newest_output(query: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    raise NotImplementedError


@checks(newest_output)
def _(answer):
    same(np.stack([answer(Q[n], K[: n + 1], V[: n + 1]) for n in range(3)]), weights @ V)
