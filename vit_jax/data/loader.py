"""Which examples make up each step. A batch is a function of the seed and the step, nothing else.

So a run resumes exactly with no iterator to save, and every host knows every other host's batch.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")
Batch = dict[str, Any]  # Arrays with a row for each example.


def epoch_random(seed: int, epoch: int) -> np.random.RandomState:
    """Gives an epoch's random numbers. Only `RandomState` is stable across NumPy's versions."""
    return np.random.RandomState([seed, epoch])


class Sampler:
    """Cuts each epoch into equal batches of at most `batch_size`, and drops no example.

    `balance` draws each label equally often. `group` puts examples of one label in one batch.
    """

    def __init__(
        self,
        labels: np.ndarray,
        batch_size: int,
        seed: int,
        repeats: int = 1,
        balance: bool = False,
        group: bool = False,
    ) -> None:
        self.labels, self.seed, self.repeats, self.balance = labels, seed, repeats, balance
        self.group = group
        self.steps_per_epoch = math.ceil(len(labels) / batch_size)
        self.largest_batch = math.ceil(len(labels) / self.steps_per_epoch)
        self.smallest_batch = len(labels) // self.steps_per_epoch
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)

    def with_seed(self, seed: int) -> "Sampler":
        return Sampler(
            self.labels, self.largest_batch, seed, self.repeats, self.balance, self.group
        )

    def rows(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        rows = self._epoch(epoch)[index]
        # Repeated augmentation (Hoffer et al. 2020): fewer images, each in several versions.
        return np.resize(rows[: math.ceil(len(rows) / self.repeats)], len(rows))

    def examples_in(self, steps: int) -> int:
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * len(self.labels) + sum(map(len, self._epoch(epochs)[:rest]))

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        random, count = epoch_random(self.seed, epoch), len(self.labels)
        if self.balance:
            weights = 1 / np.bincount(self.labels)[self.labels]
            order = random.choice(count, count, p=weights / weights.sum())
        else:
            order = random.permutation(count)
        if not self.group:
            return np.array_split(order, self.steps_per_epoch)
        order = order[np.argsort(self.labels[order], kind="stable")]
        batches = np.array_split(order, self.steps_per_epoch)
        return [batches[index] for index in random.permutation(len(batches))]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ImageSize:
    """The resolution to train a batch at. It is static, so each size gets a compiled step."""

    rows: int
    columns: int


@dataclasses.dataclass(frozen=True)
class Loader:
    """Makes each step's batch from the training split, whose examples are dicts."""

    split: Any
    collate: Callable[[list[dict[str, Any]]], Batch]  # The task's.
    sampler: Sampler
    # With these rows given, each example is one of them, and has the sampled image beside it.
    labelled_rows: np.ndarray | None = None
    sizes: Sequence[ImageSize] = ()  # A growing resolution: one for each equal part of
    planned_steps: int = 1  # so many steps.

    def batch(self, step: int, indices: np.ndarray) -> Batch:
        """These rows of the step's batch. Those past its end are copies, which are masked out."""
        rows, epoch = self.sampler.rows(step), step // self.sampler.steps_per_epoch
        wanted = indices % len(rows)
        if self.split.streamed:  # Decoding is slow, so each host reads only its own rows.
            batch = self.read(rows[wanted], epoch)
        else:  # The whole batch decides how far sentences are padded.
            batch = {name: x[wanted] for name, x in self.read(rows, epoch).items()}
        batch |= {"example_index": indices, "example_mask": indices < len(rows)}
        if self.sizes:
            batch["size"] = self.sizes[bisect.bisect(self.first_steps(), step) - 1]
        return batch

    def read(self, rows: np.ndarray, epoch: int = 0) -> Batch:
        examples = [self.split[row] for row in rows]
        if self.labelled_rows is not None:
            order = _partner_order(len(self.split), self.sampler.seed, epoch)
            partners = self.labelled_rows[order[rows] % len(self.labelled_rows)]
            examples = [
                self.split[partner] | {"unlabelled_pixels": example["pixels"]}
                for partner, example in zip(partners, examples, strict=True)
            ]
        # `visits` goes up by one each time that an example comes round again.
        return self.collate(examples) | {"visits": (rows + epoch).astype(np.int32)}

    def sample(self, rows: np.ndarray) -> Batch:
        """A batch of these rows, for checks and counts. It reads no other example."""
        alone = None if self.labelled_rows is None else np.arange(len(rows))
        if self.labelled_rows is not None:
            rows = np.resize(self.labelled_rows, len(rows))
        few = dataclasses.replace(self, split=self.split.take(rows), labelled_rows=alone)
        indices = np.arange(len(rows), dtype=np.int32)
        return few.read(indices) | {"example_index": indices, "example_mask": indices >= 0}

    def first_steps(self) -> list[int]:
        """The step at which each of the `sizes` begins."""
        parts = max(len(self.sizes), 1)
        return [-(-part * self.planned_steps // parts) for part in range(parts)]


@functools.lru_cache(maxsize=2)
def _partner_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch, 1]).permutation(count)


def read_batches(read: Callable[[int], T], steps: range, *, streamed: bool) -> Iterator[T]:
    """`read(step)` for each step. When that means decoding files, Grain's threads work ahead."""
    if not streamed:
        return map(read, steps)
    import grain
    import joblib

    threads = min(joblib.cpu_count(), 16)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    return iter(grain.MapDataset.source(steps).map(read).to_iter_dataset(options))


def on_all_cores(
    function: Callable[[Any], T], items: Iterable[Any], ahead: int = 32
) -> Iterator[T]:
    """`map`, on threads that stay `ahead` items in front. Pillow decodes without Python's lock."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        futures = (pool.submit(function, item) for item in items)
        waiting = collections.deque(itertools.islice(futures, ahead))
        while waiting:
            waiting.extend(itertools.islice(futures, 1))
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
