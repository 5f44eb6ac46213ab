"""Nearest neighbours by cosine, in bounded memory."""

import numpy as np

BLOCK = 2**24  # Similarities that are in memory at once.


def unit(features: np.ndarray) -> np.ndarray:
    """Scales each row to a length of 1, so that a dot product is a cosine."""
    lengths = np.linalg.norm(features, axis=-1, keepdims=True)
    return (features / np.maximum(lengths, 1e-12)).astype(np.float32)


def nearest(queries: np.ndarray | None, bank: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's k largest dot products with the bank, best first, and their rows.

    With no `queries`, each row of the bank is compared with the bank's other rows.
    """
    skips_itself = queries is None
    queries = bank if queries is None else queries
    k = min(k, len(bank) - 1 if skips_itself else len(bank))
    queries_at_once = max(1, BLOCK // len(bank))
    best_products = []
    best_rows = []
    for start in range(0, len(queries), queries_at_once):
        products = queries[start : start + queries_at_once] @ bank.T
        if skips_itself:
            np.fill_diagonal(products[:, start:], -np.inf)
        rows = np.argpartition(products, -max(k, 1), axis=1)[:, len(bank) - k :]
        best_first = np.argsort(-np.take_along_axis(products, rows, axis=1))
        rows = np.take_along_axis(rows, best_first, axis=1)
        best_products.append(np.take_along_axis(products, rows, axis=1))
        best_rows.append(rows)
    return np.concatenate(best_products), np.concatenate(best_rows)
