"""How good features are with no head to read them: an image's nearest labelled neighbours vote."""

import numpy as np

from vit_jax.data.examples import NO_LABEL
from vit_jax.data.sampling import sample

MAX_BANK_SIZE = 5000
NEIGHBOURS, TEMPERATURE = 20, 0.07  # As in Caron et al. 2021, arXiv:2104.14294, appendix F.1.
BLOCK = 2**24  # Similarities that are in memory at once.


def unit(features: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(features, axis=-1, keepdims=True)
    return (features / np.maximum(lengths, 1e-12)).astype(np.float32)


def nearest(queries: np.ndarray | None, bank: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k largest dot products, best first, and their rows. None asks for each row's others."""
    asked, found = bank if queries is None else queries, []
    k, step = min(k, len(bank) - (queries is None)), max(1, BLOCK // len(bank))
    for start in range(0, len(asked), step):
        products = asked[start : start + step] @ bank.T
        if queries is None:
            np.fill_diagonal(products[:, start:], -np.inf)
        rows = np.argpartition(products, -max(k, 1), axis=1)[:, len(bank) - k :]
        rows = np.take_along_axis(rows, np.argsort(-np.take_along_axis(products, rows, 1)), 1)
        found.append((np.take_along_axis(products, rows, 1), rows))
    return np.concatenate([x for x, _ in found]), np.concatenate([x for _, x in found])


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
