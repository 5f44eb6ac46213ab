"""Seeded samples of rows that keep the classes in proportion.

With `blocks`, which give each row a number, a sample comes from as few of those as it can.
"""

import numpy as np


def hold_out(
    labels: np.ndarray, fraction: float, seed: int, blocks: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the rows to keep and to hold out, stratified by class. Every class keeps an example."""
    order, rank, size = _shuffled_ranks(labels, seed, blocks)
    spare = order[rank[order] < size[order] - 1]
    held = np.sort(spare[: max(1, round(fraction * len(labels)))])
    return np.delete(np.arange(len(labels)), held), held


def sample(
    labels: np.ndarray, limit: int, seed: int, blocks: np.ndarray | None = None
) -> np.ndarray:
    """The rows of a sample that keeps the classes' proportions. A limit of 0 takes all."""
    if not 0 < limit < len(labels):
        return np.arange(len(labels))
    return np.sort(_shuffled_ranks(labels, seed, blocks)[0][:limit])


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """Gives a random order, every stretch of which has the classes in about their proportions."""
    _, rank, size = _shuffled_ranks(labels, seed, None)
    return np.argsort((rank + np.random.RandomState([seed, 1]).random_sample(len(rank))) / size)


def _shuffled_ranks(
    labels: np.ndarray, seed: int, blocks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives an order whose every prefix is stratified, each row's rank, and its class's size."""
    random = np.random.RandomState(seed)
    shuffled = random.permutation(len(labels))
    if blocks is not None:
        _, firsts, numbers = np.unique(blocks, return_index=True, return_inverse=True)
        turns = random.permutation(len(labels))[firsts][numbers]
        shuffled = shuffled[np.argsort(turns[shuffled], kind="stable")]
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    rank = np.empty(len(labels), int)
    rank[grouped] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[grouped]]
    quantile = (rank + 0.5) / sizes[labels]
    return shuffled[np.argsort(quantile[shuffled], kind="stable")], rank, sizes[labels]
