# %% [markdown]
# # 6. The decoder
#
# This lesson needs lessons [1](1_attention.md) and [2](2_encoder.md). The ViT does not need it: it is
# about the Transformer that the ViT was cut from.
#
# **How can a model write a sentence, when it has one answer for each token?** It writes one token
# at a time, and reads what it has written. Here a token stands for a word. The encoder reads the
# **source** sentence, and a second stack, the **decoder**, writes the **target**. This is the whole
# model ([Vaswani et al. 2017](https://arxiv.org/abs/1706.03762), figure 1), and we write all of it.
#
# ![The encoder and the decoder, with their embeddings, positions and Add & Norm](diagrams/decoder.svg)
#
# ## Words as numbers
#
# We translate into a made-up language, in which adjectives and articles follow their noun, and the
# verb comes last. Each word gets a number, as do three special tokens. `<sos>` starts a sentence,
# `<eos>` ends it, and `<pad>` fills it up, so that all sentences of a batch have one length.

# %%
import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from course import checks, draw_table, same

import vit_jax
from vit_jax.models import Mlp
from vit_jax.models.positions import sinusoids

ARTICLES = {"the": "li", "a": "un"}
ADJECTIVES = {"red": "ruba", "small": "pika", "old": "vela", "happy": "joya"}
NOUNS = {"cat": "miso", "dog": "wafo", "bird": "tipo", "child": "nino", "horse": "kabo"}
VERBS = {"sees": "vidas", "likes": "amas", "follows": "sekas", "hears": "audas"}
DICTIONARY = ARTICLES | ADJECTIVES | NOUNS | VERBS
WORDS = ["<pad>", "<sos>", "<eos>", *DICTIONARY, *DICTIONARY.values()]
PAD = 0
SOS = 1
EOS = 2
LENGTH = 10
random = np.random.default_rng(0)


def numbers(words: list[str]) -> list[int]:
    return [*map(WORDS.index, words), EOS] + [PAD] * (LENGTH - 1 - len(words))


def phrase() -> list[str]:
    adjectives = random.choice(list(ADJECTIVES), random.integers(3), replace=False)
    return [random.choice(list(ARTICLES)), *adjectives, random.choice(list(NOUNS))]


def pair() -> tuple[list[int], list[int]]:
    subject = phrase()
    verb = random.choice(list(VERBS))
    thing = phrase()
    translated = [DICTIONARY[word] for word in (*subject[::-1], *thing[::-1], verb)]
    return numbers([*subject, verb, *thing]), numbers(translated)


pairs = random.permutation(np.unique([pair() for _ in range(5000)], axis=0))  # None is there twice.
held_out = pairs[:200]
training = pairs[200:]

# %% [markdown]
# ## The target is shifted right
#
# The decoder is trained on all positions at once. If its input were the target, each position could
# just copy its own word. So its input is the target **shifted right** by one, behind `<sos>`. Each
# position gets the word before, and must give the next.


# %%
def shifted_right(targets: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.full((len(targets), 1), SOS), targets[:, :-1]], axis=1)


source, target = training[0]
for name, row in (("source", source), ("gets", shifted_right(target[None])[0]), ("gives", target)):
    print(f"{name:7}", *(f"{WORDS[number]:7}" for number in row))

# %% [markdown]
# ## Masked attention: the causal mask
#
# A position's answer is still the next position's input, and attention could fetch it from there.
# A **causal mask** $M$ forbids that. It sets the scores of later keys to $-\infty$, and so their
# weights to 0 (section 3.2.3):
#
# $$\mathrm{softmax}\left(\frac{QK^\top}{\sqrt{d}} + M\right) V$$
#
# $M_{ij}$ is 0 where $j \le i$, and $-\infty$ elsewhere. On the numbers of lesson 1, the first token
# then sees only itself, and the last row is as it was.

# %%
Q = jnp.float32([[1, 0, 2], [2, 2, 2], [2, 1, 3]])
K = jnp.float32([[0, 1, 1], [4, 4, 0], [2, 3, 1]])
V = jnp.float32([[1, 2, 3], [2, 8, 0], [2, 6, 3]])

weights = jax.nn.softmax(jnp.where(jnp.tri(3, dtype=bool), Q @ K.T / jnp.sqrt(3), -jnp.inf))
_, (left, right) = plt.subplots(1, 2, figsize=(5.6, 2.9), layout="constrained")
draw_table(left, weights, "weights", "query", "key")
draw_table(right, weights @ V, "output", "token")
plt.show()

# %% [markdown]
# ## Cross-attention, and the two blocks
#
# After looking back at its own tokens, a decoder block looks across at the source sentence. That
# **cross-attention** is the same layer, with queries from the decoder, and keys and values from the
# encoder. Its mask hides the source's padding. Each step is followed by **Add & Norm**: the residual
# sum and then a LayerNorm, which is lesson 2's post-norm.
#
# We write them as Flax modules. A module is a class, and under `@nn.compact` its `__call__` makes
# layers where it uses them. `sow` keeps an array for us to draw later.

# %%
WIDTH = 64
HEADS = 4
DEPTH = 2


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, context, mask):
        def heads(y, name):  # [batch, heads, tokens, d]
            return nn.Dense(WIDTH, name=name)(y).reshape(*y.shape[:2], HEADS, -1).swapaxes(1, 2)

        query = heads(x, "query")
        key = heads(context, "key")
        value = heads(context, "value")
        scores = query @ key.swapaxes(2, 3) / query.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
        self.sow("intermediates", "weights", weights)
        return nn.Dense(WIDTH, name="out")((weights @ value).swapaxes(1, 2).reshape(x.shape))


def add_and_norm(x, y, name):
    return nn.LayerNorm(name=f"{name}_norm")(x + y)


class EncoderBlock(nn.Module):
    @nn.compact
    def __call__(self, x, is_word):
        x = add_and_norm(x, Attention(name="attn")(x, x, is_word), "attn")
        return add_and_norm(x, Mlp(2 * WIDTH, "relu", name="mlp")(x, train=False), "mlp")


class DecoderBlock(nn.Module):
    @nn.compact
    def __call__(self, x, encoded, is_word):
        causal = jnp.tri(x.shape[1], dtype=bool)
        x = add_and_norm(x, Attention(name="attn")(x, x, causal), "attn")
        x = add_and_norm(x, Attention(name="cross")(x, encoded, is_word), "cross")
        return add_and_norm(x, Mlp(2 * WIDTH, "relu", name="mlp")(x, train=False), "mlp")


# %% [markdown]
# ## Embeddings, positions, and the whole model
#
# A word's number picks a row of a learned table, its **embedding**. To that we add the positional
# encoding, which here is a fixed table of waves ([lesson 8](8_positions.md) builds it). At the end, a
# word's logit is the dot product of the output with that word's embedding (section 3.4).


# %%
class Transformer(nn.Module):
    @nn.compact
    def __call__(self, source, written):
        table = nn.Embed(len(WORDS), WIDTH, name="tokens").embedding  # [words, width]

        def embed(tokens):  # The scale makes them about as large as the positions.
            return table[tokens] * WIDTH**0.5 + sinusoids(tokens.shape[1], WIDTH)

        is_word = (source != PAD)[:, None, None]  # The same for every head and every query.
        encoded = embed(source)
        x = embed(written)
        for n in range(DEPTH):
            encoded = EncoderBlock(name=f"encoder_{n}")(encoded, is_word)
        for n in range(DEPTH):
            x = DecoderBlock(name=f"decoder_{n}")(x, encoded, is_word)
        return x @ table.T  # [batch, positions, words]


# %% [markdown]
# The loss is lesson 0's cross-entropy, at every position that is not padding. The update is AdamW, a
# refinement of gradient descent that [lesson 4](4_training.md) explains.

# %%
model = Transformer()
optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, 60, 500))


def loss(params, source, target):
    logits = model.apply(params, source, shifted_right(target))
    return optax.softmax_cross_entropy_with_integer_labels(logits, target).mean(where=target != PAD)


@jax.jit
def step(params, state, batch):
    updates, state = optimizer.update(
        jax.grad(loss)(params, batch[:, 0], batch[:, 1]), state, params
    )
    return optax.apply_updates(params, updates), state


params = {"params": jax.jit(model.init)(jax.random.key(0), source[None], target[None])["params"]}
state = optimizer.init(params)
for _ in range(500):
    params, state = step(params, state, random.choice(training, 48))

# %% [markdown]
# ## Greedy decoding
#
# To translate there is no target. Start from `<sos>`, take the most probable next word, write it into
# the next place, and repeat. The causal mask hides the places that are still empty.

# %%
forward = jax.jit(lambda *inputs: model.apply(params, *inputs, mutable="intermediates"))


def greedy(sources: np.ndarray) -> np.ndarray:
    written = np.full((len(sources), LENGTH), PAD)
    for place in range(LENGTH):
        logits, _ = forward(sources, shifted_right(written))
        has_ended = (written == EOS).any(axis=1)
        written[:, place] = np.where(has_ended, PAD, logits[:, place].argmax(axis=-1))
    return written


sentence = "the small red cat follows a happy dog"
sources = np.array([numbers(sentence.split()), *held_out[:, 0]])
written = greedy(sources)
exact = (written[1:] == held_out[:, 1]).all(axis=1).mean()
print(sentence, "->", *(WORDS[number] for number in written[0] if number != PAD))
print(f"{exact:.0%} of the held-out sentences are right in every word.")
assert exact > 0.9

# %% [markdown]
# Word for word, that is "cat red small the dog happy a follows". The cross-attention shows which
# source words the decoder read for each word that it wrote. Look for the layer whose bright cells
# jump about in that order.

# %%
logits, seen = forward(sources, shifted_right(written))
_, panels = plt.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
for layer, axes in enumerate(panels):
    (across,) = seen["intermediates"][f"decoder_{layer}"]["cross"]["weights"]
    axes.imshow(across[0].mean(axis=0)[:9, :9], cmap="magma", vmin=0)
    axes.set_xticks(range(9), [WORDS[number] for number in sources[0, :9]], rotation=90)
    axes.set_yticks(range(9), [WORDS[number] for number in written[0, :9]])
    axes.set_title(f"Layer {layer}, mean of the heads")
plt.show()

# %% [markdown]
# ## It is the library's model
#
# Our layers have the names of those in [`transformer.py`](../../vit_jax/translation/transformer.py), so our
# parameters fit it, and give the same logits.

# %%
theirs = vit_jax.models.Transformer(len(WORDS), WIDTH, DEPTH, HEADS, mlp_ratio=2.0)
inputs = jnp.asarray(sources), shifted_right(written)
same(jax.jit(lambda: theirs.apply(params, *inputs, train=False))(), logits, tolerance=1e-3)

# %% [markdown]
# Our loop computed every earlier token again at each step. Under a causal mask they cannot change,
# so [`decoding.py`](../../vit_jax/translation/decoding.py) keeps their keys and values, and computes
# only the newest. It also follows several candidates at once, which is **beam search**.
# [Translation](../guides/translate.md) trains this model on real sentences.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Build a mask `[queries, keys]` that is true where a query may look: never ahead, and never at
# `padding`. (Our decoder does without the second part. Why can it?)


# %%
def decoder_mask(tokens: np.ndarray, padding: int) -> np.ndarray:
    raise NotImplementedError


@checks(decoder_mask)
def _(answer):
    is_word = np.array([1, 1, 0, 1])
    slips = {"The padding is not hidden.": np.tri(4)}
    slips["Padding is hidden as a key, and not as a query."] = np.tri(4) * is_word[:, None]
    slips["A token may look at itself."] = np.tri(4, k=-1) * is_word
    same(answer(np.array([5, 9, PAD, 7]), PAD), np.tri(4) * is_word, slips=slips)


# %% [markdown]
# **2.** With the earlier keys and values kept, the newest token needs no mask. Give its output from
# its own query `[d]`, and the keys and values so far, its own included.


# %%
def newest_output(query: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    raise NotImplementedError


@checks(newest_output)
def _(answer):
    for n in range(3):
        unscaled = jax.nn.softmax(K[: n + 1] @ Q[n]) @ V[: n + 1]
        slips = {"The scores are not divided by the square root of d.": unscaled}
        same(answer(Q[n], K[: n + 1], V[: n + 1]), (weights @ V)[n], slips=slips)
