# %% [markdown]
# # 4. From pixels to tokens
#
# Attention compares every token with every other, so a token for each pixel is too many: a picture
# of 224x224 would need 2.5 billion scores in each head. The ViT cuts the picture into patches, and
# makes a token of each by one shared matrix $E$. It puts a learned class token in front, and adds
# positions:
#
# $$z_0 = [\,x_\text{class};\; x_1 E;\; \dots;\; x_N E\,] + P$$

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

from vit_jax.models import PRESETS, EncoderBlock, ViT

image = np.float32(load_digits().images[3][..., None] / 16)  # [8, 8, 1]
patches = image.reshape(4, 2, 4, 2, 1).swapaxes(1, 2).reshape(16, 4)  # 16 patches of 2x2 pixels.

_, (whole, cut, rows) = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
for axes, title in ((whole, "A picture"), (cut, "16 patches")):
    axes.imshow(image, cmap="gray_r")
    axes.set(title=title, xticks=[], yticks=[])
for number in range(16):
    row, column = 2 * (number // 4), 2 * (number % 4)
    cut.add_patch(plt.Rectangle((column - 0.5, row - 0.5), 2, 2, fill=False, color="C1"))
    cut.text(column + 0.5, row + 0.5, number, color="C1", ha="center", va="center", weight="bold")
rows.imshow(patches, cmap="gray_r", aspect=0.5)
rows.set(title="A row for each", xticks=[], yticks=range(0, 16, 3))
plt.show()

# %% [markdown]
# ## The convolution is that matrix
#
# A convolution multiplies each window of the picture by the same weights. When its stride equals
# its size, the windows are the patches, and its kernel is $E$ in another shape.

# %%
vit = ViT(num_classes=10, patch_size=2, width=32, depth=2, num_heads=4)
images = jnp.asarray(image[None])
p = vit.init(jax.random.key(0), images, train=False)["params"]

kernel = p["patches"]["kernel"]  # [2, 2, 1, 32]
tokens = patches @ kernel.reshape(4, 32)
layout = ("NHWC", "HWIO", "NHWC")
convolved = jax.lax.conv_general_dilated(images, kernel, (2, 2), "VALID", dimension_numbers=layout)
np.testing.assert_allclose(convolved.reshape(16, 32), tokens, atol=1e-6)

# %% [markdown]
# ## The class token, and the whole ViT
#
# The encoder gives a vector for each token, and a classifier needs one for the picture. The class
# token is an extra token that belongs to no patch. It starts the same for every picture, so all
# that it holds at the end was gathered by attention. The head reads it alone.

# %%
x = jnp.concatenate([p["cls_token"], tokens[None]], axis=1) + p["positions"]  # [1, 17, 32]
for index in range(2):
    x = EncoderBlock(num_heads=4).apply({"params": p[f"block_{index}"]}, x, train=False)
features = jax.nn.standardize(x[:, 0], epsilon=1e-6)  # The last LayerNorm.
logits = features @ p["head"]["kernel"]  # Biases start at zero.
np.testing.assert_allclose(vit.apply({"params": p}, images, train=False), logits, atol=1e-5)

# %% [markdown]
# ## Two heads
#
# That was the linear head, which the paper uses for fine-tuning. For pre-training it puts a hidden
# layer with tanh in front.

# %%
hidden = {"kernel": jax.random.normal(jax.random.key(1), (32, 32)) / 6, "bias": jnp.zeros(32)}
ours = vit.clone(head="mlp").apply({"params": {**p, "pre_logits": hidden}}, images, train=False)
np.testing.assert_allclose(
    ours, jnp.tanh(features @ hidden["kernel"]) @ p["head"]["kernel"], atol=1e-5
)

# %% [markdown]
# ## Where Mini-ViT's parameters are

# %%
mini = ViT(num_classes=10, **PRESETS["mini"])
shapes = jax.eval_shape(
    lambda: mini.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)), train=False)
)
counts = {
    name: sum(x.size for x in jax.tree.leaves(part)) for name, part in shapes["params"].items()
}
for name, count in counts.items():
    print(f"{name:10} {count:8,}")
assert sum(counts.values()) == 809_354

# %% [markdown]
# The blocks hold 98% of them. The model is in [`vit.py`](../../vit_jax/models/vit.py).
