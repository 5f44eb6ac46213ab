# %% [markdown]
# # 3. The decoder
#
# A decoder writes a sentence one token at a time. It is trained on all positions at once, with the
# true sentence as its input, so each position must be kept from seeing the token that it should
# predict. A **causal mask** sets the scores of later keys to $-\infty$, and so their weights to 0:
#
# $$\mathrm{softmax}\left(\frac{QK^\top}{\sqrt{d}} + M\right) V, \qquad
#   M_{ij} = 0 \text{ if } j \le i \text{, else } -\infty$$

# %%
import tempfile

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import vit_jax
from vit_jax.data.special_tokens import EOS, PAD, SOS
from vit_jax.models.attention import attention_weights

np.set_printoptions(precision=4, suppress=True)
Q = jnp.float32([[1, 0, 2], [2, 2, 2], [2, 1, 3]])  # From lesson 1.
K = jnp.float32([[0, 1, 1], [4, 4, 0], [2, 3, 1]])
V = jnp.float32([[1, 2, 3], [2, 8, 0], [2, 6, 3]])

causal = jnp.tri(3, dtype=bool)
weights = jax.nn.softmax(jnp.where(causal, Q @ K.T / jnp.sqrt(3), -jnp.inf))
print(f"weights\n{weights}\noutput\n{weights @ V}")

ours = attention_weights(Q[None, :, None], K[None, :, None], causal[None, None])
np.testing.assert_allclose(ours[0, 0], weights, atol=1e-6)

# %% [markdown]
# The first token sees only itself, so its output is its own value. The last row is as in lesson 1.
#
# ## Cross-attention
#
# After looking back at its own tokens, a decoder block looks across at the source sentence. That is
# the same attention, with queries from the decoder, and keys and values from the encoder.
#
# ```text
# source -> [self-attention, MLP] x N ------------------+ keys and values
#                                                       v
# <sos> + target so far -> [masked self-attention, cross-attention, MLP] x N -> next token
# ```
#
# We train a small one on the toy corpus, where adjectives and articles follow their noun, and the
# verb comes last.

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
# Start from `<sos>`, take the most probable next token, append it, and repeat until `<eos>`.


# %%
@jax.jit
def forward(source: jax.Array, target: jax.Array) -> tuple[jax.Array, dict]:
    return model.module.apply(model.variables, source, target, train=False, mutable="intermediates")


sentence = "the small red cat follows a happy dog"
source, written = model.tokenizer.encode(sentence), [SOS]
while written[-1] != EOS:
    target = written + [PAD] * (16 - len(written))  # One shape, so that it compiles once.
    logits, seen = forward(np.array([source]), np.array([target]))
    chances = jax.nn.softmax(logits[0, len(written) - 1])
    written.append(int(chances.argmax()))
    *so_far, newest = model.tokenizer.pieces(written)
    print(f"{''.join(so_far).replace('▁', ' '):45} -> {newest.strip('▁'):6} {chances.max():.0%}")

assert model.tokenizer.decode(written) == "miso ruba pika li wafo joya un sekas"
assert model.tokenizer.decode(written) == model.translate(sentence, beam=1)

# %% [markdown]
# The cross-attention shows which source words it read for each word that it wrote.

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
# Sentences in a batch are padded to one length. Padding is masked as a **key**, so no real token
# reads it. It needs no mask as a **query**: it computes something, which nothing reads and the loss
# ignores.

# %%
padded, _ = forward(np.array([source + [PAD] * 5]), np.array([target]))
np.testing.assert_allclose(padded, logits, atol=1e-4)

# %% [markdown]
# Our loop computed every earlier token again at each step. Under a causal mask they cannot change,
# so [`decoding.py`](../../vit_jax/models/decoding.py) keeps their keys and values, and computes
# only the newest. It also follows several candidates at once, which is beam search.
