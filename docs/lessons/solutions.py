# %% [markdown]
# # Solutions
#
# Each passes its exercise's check. Yours may look quite different, and be as right.

# %%
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import softmax

# %% [markdown]
# ## 0. From NumPy
#
# The gradient is the probabilities less the truth, so it vanishes when the model is right and sure.


# %%
def accuracy_of(logits, labels):
    return (logits.argmax(axis=-1) == labels).mean()


def loss_gradient(logits, label):
    return softmax(logits) - np.eye(len(logits))[label]


# %% [markdown]
# ## 1. Attention
#
# A key is not its own best query: a longer key that points roughly the same way scores higher. So
# we solve for the scores that we want.


# %%
def attend(query, key, value):
    return softmax(query @ key.T / np.sqrt(query.shape[-1]), axis=-1) @ value


def query_for(keys, wanted):
    return np.linalg.solve(keys, 50 * np.eye(3)[wanted])


def multi_head_attention(p, x, heads):
    slices = [jnp.hsplit(x @ p[name], heads) for name in ("query", "key", "value")]
    scale = (x.shape[1] / heads) ** 0.5
    outputs = [jax.nn.softmax(q @ k.T / scale) @ v for q, k, v in zip(*slices, strict=True)]
    return jnp.hstack(outputs) @ p["out"]


# %% [markdown]
# ## 2. The encoder block
#
# Two thirds of a block's parameters are in its MLP.


# %%
def post_norm_block(x, attend, mlp, norm):
    x = norm(x + attend(x))
    return norm(x + mlp(x))


def parameters_in_a_block(width):
    attention = 4 * (width * width + width)
    mlp = (width * 4 * width + 4 * width) + (4 * width * width + width)
    return attention + mlp + 2 * 2 * width


def encoder_block(p, x, attend):
    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6)

    x = x + attend(norm(x))
    return x + jax.nn.gelu(norm(x) @ p["expand"]) @ p["project"]


# %% [markdown]
# ## 3. From pixels to tokens


# %%
def patches_of(image, size):
    rows, columns, channels = image.shape
    cells = image.reshape(rows // size, size, columns // size, size, channels)
    return cells.swapaxes(1, 2).reshape(-1, size * size * channels)


def mean_pooled_logits(tokens, head_kernel):
    return jax.nn.standardize(tokens, epsilon=1e-6).mean(axis=1) @ head_kernel


def patch_embedding(p, image, size):
    rows, columns, channels = image.shape
    cells = image.reshape(rows // size, size, columns // size, size, channels)
    patches = cells.swapaxes(1, 2).reshape(-1, size * size * channels)
    return jnp.vstack([p["class"], patches @ p["patches"]]) + p["positions"]


# %% [markdown]
# ## 4. Training


# %%
def cosine_decay(step, warmup, total):
    return (1 + np.cos(np.pi * (step - warmup) / (total - warmup))) / 2


def smoothed_loss(logits, labels, smoothing):
    classes = logits.shape[-1]
    target = (1 - smoothing) * np.eye(classes)[labels] + smoothing / classes
    return -(target * jax.nn.log_softmax(logits)).sum(axis=-1)


def your_vit(p, image):
    x = patch_embedding(p, image, 4)
    for block in p["blocks"]:
        x = encoder_block(block, x, lambda y, block=block: multi_head_attention(block, y, 4))
    return jax.nn.standardize(x[0]) @ p["head"]


def your_step(p, state, images, labels, model, optimizer):
    def loss(p):
        logits = jax.vmap(model, in_axes=(None, 0))(p, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    updates, state = optimizer.update(jax.grad(loss)(p), state, p)
    return optax.apply_updates(p, updates), state


def your_training(p, images, labels):
    optimizer = optax.adamw(1e-3)
    random = np.random.default_rng(0)
    step = jax.jit(lambda *given: your_step(*given, your_vit, optimizer))
    state = optimizer.init(p)
    for _ in range(20):
        for rows in random.permutation(len(images)).reshape(-1, 50):
            p, state = step(p, state, images[rows], labels[rows])
    return p


# %% [markdown]
# ## 5. Reading a real run


# %%
def dropout(x, keep, rate):
    return np.where(keep, x / (1 - rate), 0)


def mean_distance(weights, coords):
    distances = np.linalg.norm(coords[:, None] - coords[None], axis=-1)
    return (weights * distances).sum(axis=-1).mean()


# %% [markdown]
# ## 6. The decoder
#
# A target's padding comes last, so the causal mask already hides it from every real word.


# %%
def decoder_mask(tokens, padding):
    return np.tri(len(tokens), dtype=bool) & (tokens != padding)[None]


def newest_output(query, keys, values):
    return softmax(keys @ query / np.sqrt(len(query))) @ values


# %% [markdown]
# ## 7. CNNs and ViTs
#
# ViT-Base would need 4,608 tokens. With its 197, the dense layers are 96% of the work.


# %%
def receptive_field(layers):
    field = spacing = 1
    for window, stride in layers:
        field += (window - 1) * spacing
        spacing *= stride
    return field


def tokens_at_which_attention_dominates(width):
    return 6 * width


# %% [markdown]
# ## 8. Positional encoding


# %%
def window_bias(coords):
    apart = np.abs(coords[:, None] - coords[None]).max(axis=-1)
    return np.where(apart <= 1, 0, -np.inf)


def swiglu(x, gate, expand, project):
    gated = x @ gate
    return (gated / (1 + np.exp(-gated)) * (x @ expand)) @ project


# %% [markdown]
# ## 9. Learning without labels
#
# After a collapse each view guesses among all the others. The loss is high, so training avoids it.


# %%
def collapsed_loss(images):
    return math.log(2 * images - 1)


def pseudo_labels(logits, threshold):
    sure = softmax(logits, axis=-1).max(axis=-1) >= threshold
    return np.where(sure, logits.argmax(axis=-1), -1)


# %% [markdown]
# ## 10. Images and text


# %%
def best_images(cosines, caption, count):
    return np.argsort(-cosines[:, caption])[:count]


def siglip_loss(scores):
    signs = 2 * np.eye(len(scores)) - 1
    return np.log1p(np.exp(-signs * scores)).sum() / len(scores)


# %% [markdown]
# ## 11. Running an experiment
#
# Half the margin takes four times the seeds. And of 14 useless ideas, one more likely than not
# gets a verdict.


# %%
def seeds_needed(std, margin):
    return math.ceil(8 * (std / margin) ** 2)


def false_positive_rate(ideas):
    return 1 - 0.95**ideas


# %% [markdown]
# ## 12. The cost of attention
#
# Each half is shrunk to the larger of the two largest scores. The global blocks keep a third of the
# pairs however large the image is, so such a model is still quadratic, only three times cheaper.


# %%
def joined(first, second):
    largest = np.maximum(first[0], second[0])
    one = np.exp(first[0] - largest)
    other = np.exp(second[0] - largest)
    return (one * first[2] + other * second[2]) / (one * first[1] + other * second[1])


def fraction_of_pairs(tokens, side):
    return (4 + 8 * side**2 / tokens) / 12


# %% [markdown]
# ## 13. Which heads does a ViT need?


# %%
def pruning_order(score, count):
    off = []
    while len(off) < count:
        off.append(max((n for n in range(count) if n not in off), key=lambda n: score([*off, n])))
    return off
