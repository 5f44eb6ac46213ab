"""Reading on all the cores. Pillow decodes without Python's lock."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


@functools.cache
def cores() -> int:
    """How many this process may use, within its affinity and its container's limit."""
    import joblib

    return joblib.cpu_count()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def in_parallel(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`map` over one batch, with a few parts of it for each core. All batches share the threads."""
    size = -(-len(items) // (2 * cores())) or 1
    parts = (items[start : start + size] for start in range(0, len(items), size))
    return [x for part in _pool().map(lambda part: list(map(function, part)), parts) for x in part]


def on_all_cores(
    function: Callable[[Any], T], items: Iterable[Any], ahead: int = 32
) -> Iterator[T]:
    """`map` over any number of items, on threads that stay at least `ahead` of them in front."""
    pool = ThreadPoolExecutor(cores())
    try:
        futures = (pool.submit(function, item) for item in items)
        waiting = collections.deque(itertools.islice(futures, max(ahead, 2 * cores())))
        while waiting:
            waiting.extend(itertools.islice(futures, 1))
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
