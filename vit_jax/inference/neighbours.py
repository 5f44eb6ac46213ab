"""The k-NN score of features that have no head: an image's nearest labelled neighbours vote."""

import numpy as np

from vit_jax.data.examples import NO_LABEL
from vit_jax.data.neighbours import nearest, unit
from vit_jax.data.sampling import sample

MAX_BANK_SIZE = 5000
# Both values are those of Caron et al. 2021, arXiv:2104.14294, appendix F.1.
NEIGHBOURS = 20
TEMPERATURE = 0.07


def bank_rows(labels: np.ndarray) -> np.ndarray:
    """Returns the rows of the labelled training images that make up the k-NN bank."""
    known = np.flatnonzero(labels != NO_LABEL)
    return known[sample(labels[known], MAX_BANK_SIZE, seed=0)] if len(known) else known


def votes(
    queries: np.ndarray | None, bank: np.ndarray, labels: np.ndarray, classes: int
) -> np.ndarray:
    """Returns logits [queries, classes], from the cosines of features less the bank's mean.

    Without `queries`, each image of the bank is a query, and is not its own neighbour.
    """
    mean = bank.mean(axis=0)
    queries = None if queries is None else unit(queries - mean)
    cosines, rows = nearest(queries, unit(bank - mean), NEIGHBOURS)
    tally = np.full((len(rows), classes), 1e-20)
    np.add.at(tally, (np.arange(len(rows))[:, None], labels[rows]), np.exp(cosines / TEMPERATURE))
    return np.log(tally)


def feature_std(features: np.ndarray) -> float:
    """Returns 0 if all features point one way, and 1 if they cancel out (Chen and He 2021)."""
    return float(np.sqrt(unit(features).var(axis=0, dtype=float).sum()))
