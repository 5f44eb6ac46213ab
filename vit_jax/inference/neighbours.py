"""How good features are with no head to read them: an image's nearest labelled neighbours vote."""

import numpy as np

from vit_jax.data.examples import NO_LABEL
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.sampling import sample

MAX_BANK_SIZE = 5000
NEIGHBOURS, TEMPERATURE = 20, 0.07  # As in Caron et al. 2021, arXiv:2104.14294, appendix F.1.


def bank_rows(labels: np.ndarray) -> np.ndarray:
    """The rows of the training images that vote."""
    known = np.flatnonzero(labels != NO_LABEL)
    return known[sample(labels[known], MAX_BANK_SIZE, seed=0)] if len(known) else known


def votes(
    queries: np.ndarray | None, bank: np.ndarray, labels: np.ndarray, classes: int
) -> np.ndarray:
    """Logits [queries, classes]. What all features share is taken off before their cosine."""
    mean = bank.mean(axis=0)
    cosines, rows = nearest(
        None if queries is None else unit(queries - mean), unit(bank - mean), NEIGHBOURS
    )
    tally = np.full((len(rows), classes), 1e-20)
    np.add.at(tally, (np.arange(len(rows))[:, None], labels[rows]), np.exp(cosines / TEMPERATURE))
    return np.log(tally)


def feature_std(features: np.ndarray) -> float:
    """0 if all images' features point one way, and 1 if they cancel (Chen and He 2021)."""
    return float(np.sqrt(unit(features).var(axis=0, dtype=float).sum()))
