"""Out-of-distribution detection: whether an image is like those that a model was trained on.

Probabilities only divide 100% among the known classes, and are often high for anything. Pretrained
features also describe what the model has no class for, so an outlier lies far from every training
image (Sun et al. 2022, arXiv:2204.06507).
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.data.neighbours import nearest, unit

ACCEPTED = 0.95  # The fraction of held-out images that count as familiar.
MAX_REMEMBERED = 2000
ENOUGH_HELD_OUT = 100
NEIGHBOURS = 5


@dataclasses.dataclass(frozen=True)
class Familiarity:
    bank: np.ndarray  # Training images' features, of unit length.
    threshold: np.ndarray

    @classmethod
    def fit(cls, trained: np.ndarray, held_out: np.ndarray, groups: np.ndarray) -> Self:
        """Sets the threshold from held-out images.

        If there are few, training images help, each scored against the other `groups`.
        """
        bank = unit(trained).astype(np.float16)
        scores = _scores(unit(held_out), bank) if len(held_out) else np.zeros(0, np.float32)
        if len(scores) < ENOUGH_HELD_OUT and len(np.unique(groups)) > 1:
            others = [
                _scores(bank[groups == n].astype(np.float32), bank[groups != n])
                for n in np.unique(groups)
            ]
            scores = np.concatenate([scores, *others])
        # With the threshold at this rank, at least ACCEPTED of new, similar images pass.
        rank = max(int((1 - ACCEPTED) * (len(scores) + 1)) - 1, 0)
        return cls(bank, np.sort(scores)[rank : rank + 1] - 1e-5)

    def of(self, features: np.ndarray) -> list[dict[str, float | bool]]:
        return [
            {"familiarity": float(score), "familiar": bool((score >= self.threshold).all())}
            for score in _scores(unit(features), self.bank)
        ]

    def traced(self, features: jax.Array) -> jax.Array:
        """Computes the same `familiarity` in JAX, for an export."""
        vectors = features / jnp.sqrt((features * features).sum(axis=-1, keepdims=True) + 1e-24)
        cosines = vectors @ jnp.asarray(self.bank.T, jnp.float32)
        return jax.lax.top_k(cosines, min(NEIGHBOURS, len(self.bank)))[0].mean(axis=-1)


def _scores(features: np.ndarray, bank: np.ndarray) -> np.ndarray:
    """Returns the mean cosine to the nearest few training images, since one may be an outlier."""
    return nearest(features, bank.astype(np.float32), NEIGHBOURS)[0].mean(axis=1)
