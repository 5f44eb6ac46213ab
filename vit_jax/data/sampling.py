"""Seeded samples of rows that keep the classes in proportion.

`blocks` gives the number of each row's block (see `blocks.py`). With it, a sample comes from as few
blocks as it can.
"""

import numpy as np


def hold_out(
    labels: np.ndarray, fraction: float, seed: int, blocks: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to keep and those to hold out, stratified. Every class keeps an example."""
    order, rank, class_size = shuffled_ranks(labels, seed, blocks)
    is_last_of_class = rank == class_size - 1
    candidates = order[~is_last_of_class[order]]
    count = max(1, round(fraction * len(labels)))
    held = np.sort(candidates[:count])
    kept = np.delete(np.arange(len(labels)), held)
    return kept, held


def sample(
    labels: np.ndarray, limit: int, seed: int, blocks: np.ndarray | None = None
) -> np.ndarray:
    """Returns the rows of a sample that keeps the classes' proportions. A limit of 0 takes all."""
    if not 0 < limit < len(labels):
        return np.arange(len(labels))
    order, _, _ = shuffled_ranks(labels, seed, blocks)
    return np.sort(order[:limit])


def shuffled_ranks(
    labels: np.ndarray, seed: int, blocks: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns an order of the rows, each row's random rank in its class, and its class's size.

    The order takes the classes in step, so that every prefix of it is a stratified sample.
    """
    random = np.random.RandomState(seed)
    shuffled = random.permutation(len(labels))
    if blocks is not None:  # Shuffle the blocks too, and keep each block's rows together.
        _, first_rows, block_of = np.unique(blocks, return_index=True, return_inverse=True)
        block_positions = random.permutation(len(labels))[first_rows]
        shuffled = shuffled[np.argsort(block_positions[block_of[shuffled]], kind="stable")]
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels)
    class_starts = np.cumsum(sizes) - sizes
    rank = np.empty(len(labels), int)
    rank[by_class] = np.arange(len(labels)) - class_starts[labels[by_class]]
    quantile = (rank + 0.5) / sizes[labels]
    order = shuffled[np.argsort(quantile[shuffled], kind="stable")]
    return order, rank, sizes[labels]
