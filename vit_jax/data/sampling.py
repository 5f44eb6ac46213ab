"""Seeded samples of rows that keep the classes in proportion."""

import numpy as np


def hold_out(labels: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the rows to keep and to hold out, stratified by class. Every class keeps an example."""
    order, rank, size = _shuffled_ranks(labels, seed)
    spare = order[rank[order] < size[order] - 1]
    held = np.sort(spare[: max(1, round(fraction * len(labels)))])
    return np.setdiff1d(np.arange(len(labels)), held), held


def sample(labels: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """The rows of a sample that keeps the classes' proportions. A limit of 0 takes all."""
    return np.sort(_shuffled_ranks(labels, seed)[0][: limit or None])


def _shuffled_ranks(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives an order whose every prefix is stratified, each row's rank, and its class's size."""
    shuffled = np.random.RandomState(seed).permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    rank = np.empty(len(labels), int)
    rank[grouped] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[grouped]]
    quantile = (rank + 0.5) / sizes[labels]
    return shuffled[np.argsort(quantile[shuffled], kind="stable")], rank, sizes[labels]
