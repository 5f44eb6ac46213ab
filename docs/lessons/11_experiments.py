# %% [markdown]
# # 11. Running an experiment
#
# **You changed something, and the accuracy went up by a percentage point. Did the change help?**
# One run cannot say. A run's **seed** decides its first weights, the order of its images and
# their augmentation, and another seed alone can move the result by more than that.
#
# ![Seeds of two settings are compared on val; test is scored once](diagrams/experiment.svg)
#
# So train each setting with several seeds, and compare the means. The one without your change is
# the **baseline**. Let setting $a$ have $n_a$ runs with mean $\bar{a}$ and variance $s_a^2$, and
# likewise $b$. The true difference lies in
#
# $$\bar{b} - \bar{a} \;\pm\; t \sqrt{s_a^2 / n_a + s_b^2 / n_b}$$
#
# for 95% of all such experiments. That is a **confidence interval** (Welch 1947, *Biometrika* 34,
# pages 28 to 35). The factor $t$ is about 2, and larger when there are few seeds. If the interval
# includes 0, the experiment has not shown a difference.
#
# A **sweep** runs it all. Here we ask which of two learning rates suits a very short run.

# %%
import tempfile

import matplotlib.pyplot as plt
import numpy as np
from course import checks, same
from scipy import stats

import vit_jax

short = {"train.epochs": 5, "model.depth": 1, "runtime.tensorboard": False}
with tempfile.TemporaryDirectory() as folder:
    rates = {"optimizer.learning_rate": [1e-3, 4e-3]}
    rows = vit_jax.sweep("quickstart", folder, rates, seeds=4, overrides=short)
a, b = (np.array(row["values"]) for row in rows)


def welch(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    va = a.var(ddof=1) / len(a)  # ddof=1 divides by n - 1.
    vb = b.var(ddof=1) / len(b)
    # Welch's "degrees of freedom", roughly the number of runs, pick t from Student's distribution.
    freedom = (va + vb) ** 2 / (va**2 / (len(a) - 1) + vb**2 / (len(b) - 1))
    margin = stats.t.ppf(0.975, freedom) * np.sqrt(va + vb)
    return b.mean() - a.mean() - margin, b.mean() - a.mean() + margin


same(welch(a, b), rows[1]["interval"])

_, axes = plt.subplots(figsize=(6, 2.2), layout="constrained")
for name, values in (("0.001", a), ("0.004", b)):
    axes.plot(100 * values, [name] * len(values), "o")
low, high = 100 * np.array(welch(a, b))
axes.set(xlabel="val accuracy of each seed, %", ylabel="learning rate", ylim=(-0.5, 1.5))
axes.set_title(f"The difference: {low:+.1f} to {high:+.1f} points, so {rows[1]['verdict']}")
plt.show()

# %% [markdown]
# Runs this short vary a lot, so with four seeds even a wide gap between the means may stay unclear.
#
# ## Why there are two held-out splits
#
# Those scores are on `val`, the **validation split**: held-out images for making choices. The
# **test split** is held out too, and is scored once, at the end.
#
# The reason is that choosing is a kind of training. Suppose that we try many settings which are all
# equally good, and keep the best. Its score is too high, since we picked it for its luck. A fresh
# run on fresh images does not share that luck. Below, the more settings are tried, the better the
# winner looks on `val`, while on test nothing is gained.

# %%
random = np.random.default_rng(0)
tries = np.array([1, 2, 5, 10, 20, 50])
val, test = random.normal(90, 0.5, size=(2, 2000, 50))  # Every setting is worth 90%.
winners = [(np.arange(2000), val[:, :count].argmax(axis=1)) for count in tries]
reported, real = ([scores[each].mean() for each in winners] for scores in (val, test))
assert reported[-1] > 91 and abs(real[-1] - 90) < 0.05

_, axes = plt.subplots(figsize=(5.5, 3), layout="constrained")
axes.plot(tries, reported, "o-", label="the winner on val")
axes.plot(tries, real, "s-", label="the same setting on test")
axes.set(xlabel="settings tried", ylabel="accuracy, %", title="A simulation")
axes.legend()
plt.show()

# %% [markdown]
# ## Before you believe it
#
# - **Give both sides the same compute, and the same care.** A tuned idea beats an untuned baseline.
# - **A short run answers for short runs.** The changes of [lesson 8](8_positions.md) add 9.7 points
#   in a quarter of a run, and 6.5 in a whole one.
# - **If the best value is the largest or the smallest that you tried,** try beyond it.
#
# [Did my change help?](../guides/try-an-idea.md) has the commands, and [Change it](../guides/try-an-idea.md) shows
# how to plug in an idea of your own.
#
# ## Exercises
#
# [Solutions](solutions.md).
#
# **1.** Seeds vary with a standard deviation `std` in both settings. How many does each need for
# the interval's half-width to be at most `margin`? Take $t = 2$.


# %%
def seeds_needed(std: float, margin: float) -> int:
    raise NotImplementedError


@checks(seeds_needed)
def _(answer):
    for std, margin in ((0.5, 0.3), (0.2, 0.25)):
        enough = (n for n in range(1, 99) if 2 * np.sqrt(2 * std**2 / n) <= margin)
        same(answer(std, margin), next(enough))


# %% [markdown]
# **2.** You try `ideas` changes that all do nothing, each in an experiment of its own. How likely
# is it that at least one interval leaves out 0?


# %%
def false_positive_rate(ideas: int) -> float:
    raise NotImplementedError


@checks(false_positive_rate)
def _(answer):
    same([answer(1), answer(14)], stats.binom.sf(0, [1, 14], 0.05))
