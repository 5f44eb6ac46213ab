"""Nearest neighbours by cosine, in bounded memory."""

import numpy as np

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
