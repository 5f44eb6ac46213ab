"""Examples that can only be read many at a time, such as those of a parquet file's row group.

A full shuffle would read a whole block for each example. So an epoch goes through the blocks in a
random order, and mixes the examples within a sliding window of blocks, which are held in memory.
"""

import collections
import dataclasses
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from vit_jax.data.examples import Examples
from vit_jax.data.joining import BLOCK, BLOCK_BYTES
from vit_jax.data.sampling import shuffled_ranks

# A window ends at the first of these two limits, unless mixing the classes needs more blocks.
WINDOW_BYTES = 2**28
WINDOW_ROWS = 100_000
MIN_BLOCKS = 8
CACHE_MARGIN = 1.25  # The cache holds this many windows.
# A window's blocks are dealt into lanes, so that each host reads only some of the blocks.
BLOCKS_PER_LANE = 16
MAX_LANES = 64


class _Cache:
    """The most recently used blocks. When threads want the same block, only the first reads it."""

    def __init__(self) -> None:
        self.limit = CACHE_MARGIN * WINDOW_BYTES
        self._lock = threading.Lock()
        self._blocks = collections.OrderedDict[int, tuple[Future[Any], int]]()  # With their sizes.
        self._bytes = 0

    def get(self, block: int, size: int, read: Callable[[], Any]) -> Any:
        with self._lock:
            is_new = block not in self._blocks
            if is_new:
                self._blocks[block] = (Future(), size)
                self._bytes += size
            self._blocks.move_to_end(block)
            future, _ = self._blocks[block]
            while self._bytes > self.limit and len(self._blocks) > 2:
                self._drop(next(iter(self._blocks)))
        if is_new:
            try:
                future.set_result(read())
            except BaseException as error:
                future.set_exception(error)
                with self._lock:
                    self._drop(block)  # The next call tries again.
        return future.result()

    def _drop(self, block: int) -> None:
        if block in self._blocks:
            _, size = self._blocks.pop(block)
            self._bytes -= size


CACHE = _Cache()


def fit_in_memory(columns: dict[str, np.ndarray]) -> bool:
    """Says whether all the blocks of the examples with these columns fit in one window."""
    if BLOCK not in columns:
        return True
    _, first_rows = np.unique(columns[BLOCK], return_index=True)
    return columns[BLOCK_BYTES][first_rows].sum() <= WINDOW_BYTES


def blocks_of(examples: Examples) -> np.ndarray | None:
    """Returns each example's block, or None if it does not matter how many blocks are read."""
    return None if fit_in_memory(examples.columns) else examples.columns[BLOCK]


@dataclasses.dataclass(frozen=True)
class Window:
    """The sliding window of blocks within which an epoch's examples are mixed."""

    blocks: np.ndarray  # Each example's block, counted from 0, or -1 if it can be read alone.
    labels: np.ndarray  # The label of each block's first example.
    width: int  # The window's width, in blocks.

    @classmethod
    def of(
        cls, columns: dict[str, np.ndarray], labels: np.ndarray, batch_size: int, examples: int
    ) -> Self | None:
        """Returns None if one window would hold everything. `examples` is `data.shuffle_buffer`."""
        if BLOCK not in columns or not columns[BLOCK].any():
            return None
        rows = np.flatnonzero(columns[BLOCK])
        _, firsts, block_of = np.unique(
            columns[BLOCK][rows], return_index=True, return_inverse=True
        )
        num_blocks = len(firsts)
        block_bytes = columns[BLOCK_BYTES][rows[firsts]].mean()
        classes = labels[rows].astype(np.int64) - labels.min()  # A missing label is -1.

        usual_width = min(WINDOW_BYTES / block_bytes, WINDOW_ROWS * num_blocks / len(rows))
        if examples:
            wanted_width = examples * num_blocks / len(rows)
        else:  # Where the data is sorted by class, a window needs more blocks to mix a batch well.
            classes_per_block = len(np.unique(classes * num_blocks + block_of)) / num_blocks
            classes_per_batch = min(len(np.unique(classes)), batch_size)
            wanted_width = max(usual_width, MIN_BLOCKS, classes_per_batch / classes_per_block)
        width = min(math.ceil(wanted_width), num_blocks)
        CACHE.limit = CACHE_MARGIN * max(usual_width, width + 1) * block_bytes
        if width == num_blocks:
            return None
        blocks = np.full(len(labels), -1, np.int32)
        blocks[rows] = block_of
        return cls(blocks, classes[firsts], width)

    def batches(
        self, rows: np.ndarray, count: int, random: np.random.RandomState
    ) -> list[np.ndarray]:
        """Cuts an epoch's rows into `count` batches, each of which needs few new blocks."""
        num_blocks = len(self.labels)
        blocks = self.blocks[rows]
        block_order = stratified_order(self.labels, random.randint(2**31))
        positions = np.argsort(block_order)[blocks]  # Where each row's block comes in that order.
        # A row comes at a random time while its block is in the window. The last blocks' windows
        # wrap round, so that the first batches are as mixed as any.
        delays = random.random_sample(len(rows)) * np.where(blocks < 0, num_blocks, self.width)
        times = (positions + delays) % num_blocks
        batches = np.array_split(np.argsort(times, kind="stable"), count)
        # A host takes neighbouring rows of a batch, so each batch is sorted by lane.
        lanes = positions % np.clip(self.width // BLOCKS_PER_LANE, 1, MAX_LANES)
        return [rows[batch[np.argsort(lanes[batch], kind="stable")]] for batch in batches]


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns a random order of the rows. Every stretch of it keeps the classes' proportions."""
    _, rank, class_size = shuffled_ranks(labels, seed, None)
    jitter = np.random.RandomState([seed, 1]).random_sample(len(rank))
    return np.argsort((rank + jitter) / class_size)
