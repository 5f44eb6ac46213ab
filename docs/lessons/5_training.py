# %% [markdown]
# # 5. Training
#
# Training lowers the cross-entropy, $-\log p(\text{the true class})$, a batch at a time. This
# lesson runs Mini-ViT's recipe on a smaller model and the embedded digits, which takes seconds.

# %%
import json
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import vit_jax
from vit_jax.data.augment import random_crop
from vit_jax.training.optimizer import schedule

# %% [markdown]
# ## The schedule
#
# Adam sizes its steps by the gradients that it has seen, and at first it has seen too few. So the
# learning rate rises over a **warm-up** of $w$ steps. It then falls along a cosine, so that the
# last steps are small enough to settle:
#
# $$\eta_t = \eta \cdot \tfrac12 \left(1 + \cos \pi \tfrac{t - w}{T - w}\right)$$

# %%
warmup, total = 391, 20 * 391  # Mini-ViT has 391 steps in an epoch.
t = np.arange(total)
cosine = (1 + np.cos(np.pi * (t - warmup) / (total - warmup))) / 2
share = np.where(t < warmup, (t + 1) / (warmup + 1), cosine)
np.testing.assert_allclose(schedule(vit_jax.load_config("mini_vit"), 391)(t), share, atol=1e-6)

_, axes = plt.subplots(figsize=(5.5, 2.6), layout="constrained")
axes.plot(t / 391, 3e-4 * share)
axes.set(xlabel="epoch", ylabel="learning rate")
plt.show()

# %% [markdown]
# ## Augmentation
#
# A digit moved by a pixel is the same digit, but its patches are all different, and a ViT has no
# reason to know that. So we show it: pad the picture, and cut a window at a random place. For
# photographs Mini-ViT also mirrors half of them.

# %%
digit = np.uint8(load_digits().images[3] * 255 / 16)
windows = [np.pad(digit, 1)[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
_, panels = plt.subplots(1, 8, figsize=(9, 1.3), layout="constrained")
for seed, axes in enumerate(panels):
    crop = random_crop(jax.random.key(seed), digit[..., None], padding=1)[..., 0]
    assert any((crop == window).all() for window in windows)
    axes.imshow(crop, cmap="gray_r")
    axes.set(xticks=[], yticks=[])
plt.show()

# %% [markdown]
# ## Reading the curves
#
# With only 200 pictures and no augmentation, the model soon gets all of them right. On pictures
# that it has not seen it stops short. That **gap** is overfitting: it has learned the pictures,
# and not only the digits. (The training loss stays the higher one only because it includes label
# smoothing, which no model can bring to 0.)

# %%
small = {"data.train_limit": 200, "data.score_test": False, "augment.crop_padding": 0}
small |= {"train.epochs": 40, "train.eval_every_epochs": 4, "runtime.tensorboard": False}
with tempfile.TemporaryDirectory() as workdir:
    results = vit_jax.train(vit_jax.load_config("quickstart", small), workdir)
    lines = [json.loads(line) for line in Path(workdir, "metrics.jsonl").read_text().splitlines()]
    model = vit_jax.load(workdir)
assert results["train_accuracy"] > results["val_accuracy"] + 0.05

_, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
for key in ("train_accuracy", "val_accuracy"):
    points = np.array([(line["epoch"], line[key]) for line in lines if key in line])
    axes.plot(*points.T, ".-", label=key.replace("_", " "))
axes.set(xlabel="epoch")
axes.legend()
plt.show()

# %% [markdown]
# Here is the real run, Mini-ViT on CIFAR-10 ([how it was made](../results.md)). Its training curve
# is over augmented pictures, which are harder, so it understates the gap.
#
# ![Mini-ViT's loss and accuracy](../figures/mini_vit_curves.png)
#
# ## From a picture to probabilities
#
# A model expects pixels prepared exactly as in training, so its workdir records how. Its outputs
# are logits, and the softmax makes probabilities of them.

# %%
pixels = np.dstack([digit] * 3)[None]
inputs = (pixels / 255 - model.preprocessing.mean) / model.preprocessing.std
logits = jax.jit(lambda x: model.module.apply(model.variables, x, train=False))(inputs)[0]
chances = np.exp(logits) / np.exp(logits).sum()
print(f"a {model.class_names[chances.argmax()]}, with a probability of {chances.max():.0%}")
np.testing.assert_allclose(model.predict(digit).probabilities[0], chances.max(), atol=1e-5)
