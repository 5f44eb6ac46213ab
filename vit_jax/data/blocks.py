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

from vit_jax.data.sampling import stratified_order

BLOCK, BLOCK_BYTES = "block", "block bytes"  # Columns of `Examples`. Block 0 stands for none.
WINDOW_BYTES, WINDOW_ROWS = 2**28, 100_000  # Whichever is less, unless the classes need more.
MIN_BLOCKS = 8
BLOCKS_PER_LANE, MAX_LANES = 16, 64


class _Cache:
    """The blocks that were last used. When threads want the same one, only the first reads it."""

    def __init__(self) -> None:
        self.limit, self._lock = 1.25 * WINDOW_BYTES, threading.Lock()
        self._blocks: collections.OrderedDict[int, tuple[Future[Any], int]] = (
            collections.OrderedDict()
        )
        self._bytes = 0

    def get(self, block: int, size: int, read: Callable[[], Any]) -> Any:
        with self._lock:
            if is_new := block not in self._blocks:
                self._blocks[block], self._bytes = (Future(), size), self._bytes + size
            self._blocks.move_to_end(block)
            future = self._blocks[block][0]
            while self._bytes > self.limit and len(self._blocks) > 2:
                self._bytes -= self._blocks.popitem(last=False)[1][1]
        if is_new:
            try:
                future.set_result(read())
            except BaseException as error:
                future.set_exception(error)
                with self._lock:
                    self._bytes -= self._blocks.pop(block, (None, 0))[1]
        return future.result()


CACHE = _Cache()


def fit_in_memory(columns: dict[str, np.ndarray]) -> bool:
    if BLOCK not in columns:
        return True
    return (
        columns[BLOCK_BYTES][np.unique(columns[BLOCK], return_index=True)[1]].sum() <= WINDOW_BYTES
    )


@dataclasses.dataclass(frozen=True)
class Window:
    blocks: np.ndarray  # Each example's, counted from 0, or -1 if it can be read alone.
    labels: np.ndarray  # Of each block's first example.
    width: int  # In blocks.

    @classmethod
    def of(
        cls, columns: dict[str, np.ndarray], labels: np.ndarray, batch_size: int, examples: int
    ) -> Self | None:
        """Gives None if one window would hold everything. `examples` is `data.shuffle_buffer`."""
        if BLOCK not in columns or not len(rows := np.flatnonzero(columns[BLOCK])):
            return None
        _, firsts, numbers = np.unique(columns[BLOCK][rows], return_index=True, return_inverse=True)
        count, size = len(firsts), columns[BLOCK_BYTES][rows[firsts]].mean()
        kinds = labels[rows].astype(np.int64) - labels.min()
        # Where the data is sorted by class, a window needs more blocks to mix a batch well.
        in_a_block = len(np.unique(kinds * count + numbers)) / count
        for_classes = min(len(np.unique(kinds)), batch_size) / in_a_block
        usual = min(WINDOW_BYTES / size, WINDOW_ROWS * count / len(rows))
        chosen = examples * count / len(rows) or max(usual, MIN_BLOCKS, for_classes)
        width = min(math.ceil(chosen), count)
        CACHE.limit = 1.25 * max(usual, width + 1) * size
        blocks = np.full(len(labels), -1, np.int32)
        blocks[rows] = numbers
        return cls(blocks, kinds[firsts], width) if width < count else None

    def batches(
        self, rows: np.ndarray, count: int, random: np.random.RandomState
    ) -> list[np.ndarray]:
        """Cuts an epoch's rows into so many batches, each of which needs few new blocks."""
        total, blocks = len(self.labels), self.blocks[rows]
        turns = np.argsort(stratified_order(self.labels, random.randint(2**31)))[blocks]
        # The last blocks' windows wrap round, so that the first batches are as mixed as any.
        times = (
            turns + random.random_sample(len(rows)) * np.where(blocks < 0, total, self.width)
        ) % total
        # A host takes neighbouring rows of a batch. In lanes, it reads only some of the blocks.
        lanes = turns % np.clip(self.width // BLOCKS_PER_LANE, 1, MAX_LANES)
        batches = np.array_split(np.argsort(times, kind="stable"), count)
        return [rows[each[np.argsort(lanes[each], kind="stable")]] for each in batches]
